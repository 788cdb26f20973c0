// tensord: the command line.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>

#include "core/fail.h"
#include "os/socket.h"
#include "os/socket_choice.h"
#include "os/user_path.h"
#include "server/config/config_file.h"
#include "server/config/default_folders.h"
#include "server/host/inheritance.h"
#include "server/host/log.h"
#include "server/host/upkeep.h"
#include "server/rpc/grpc_setup.h"

namespace tensord::server {
namespace {

struct Arguments {
  std::optional<std::string> config;
  std::vector<std::pair<const Setting*, std::string>> flags;
  bool only_check = false;
  bool detach = false;
  std::optional<pid_t> owner;
};

void close_inherited_descriptors() {
  std::vector<int> all;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
    all.push_back(std::stoi(entry.path().filename()));
  for (const int fd : all)
    if (fd > STDERR_FILENO) close(fd);
}

// Leaves the caller's session, folder and descriptors. The standard error stays until we are ready,
// so the caller reads why a start failed, and sees end-of-file when there is no more to wait for.
void detach() {
  close_inherited_descriptors();
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there are no threads yet
  unsetenv("NOTIFY_SOCKET");  // It is the caller's.

  const pid_t child = fork();
  if (child < 0) fail_os("cannot fork");
  if (child > 0) _exit(0);
  if (setsid() < 0 || chdir("/") != 0) fail_os("cannot detach");
}

// A client starts only this user's own daemon, or a temporary one, and names its socket.
DataFolderOptions choose_data_folder(const DaemonOptions& options, bool is_per_user) {
  if (options.owner) return {};
  if (!options.data.path.empty()) return {options.data.path, options.is_detached};
  return {is_per_user || options.is_detached ? users_data_folder() : services_data_folder(), true};
}

void start(Settings settings) {
  umask(0077);
  const auto [socket, is_per_user] = choose_socket(settings.socket);
  settings.daemon.data = choose_data_folder(settings.daemon, is_per_user);
  const std::string stranded = find_stranded_store(socket);
  if (settings.daemon.is_detached) {
    detach();
    drop_clients_variables();
    // A temporary store is part of its owner's job.
    if (!settings.daemon.owner) drop_clients_restrictions();
  }
  start_logging(settings.log_level);
  set_up_grpc();
  if (!stranded.empty()) move_store(stranded, socket);
  // The caller takes only "tensord: " for a failure, so it does not mind what is logged until then.
  Instance instance(socket, settings.group);
  Fd caller;
  if (settings.daemon.is_detached) {
    caller = Fd(dup(STDERR_FILENO));
    log_to_file(log_file_path(socket));
  }
  try {
    run_daemon(instance, settings.daemon, [&caller] { caller = Fd(); });
  } catch (...) {
    if (caller) dup2(caller.get(), STDERR_FILENO);
    throw;
  }
}

void check_socket(const Settings& settings, bool only_check) {
  const SocketChoice choice = find_socket(settings.socket);
  if (choice.is_per_user && only_check) return;  // The real start may have another environment.
  check_socket_place(choice.path);
  if (choice.is_per_user && settings.group) {
    fail_invalid("no group can reach ", quote(choice.path),
                 ", which is this user's alone; with --group, give --socket too");
  }
}

// A flag wins over the file.
Settings settings_from(const Arguments& arguments) {
  Settings settings;
  settings.daemon.owner = arguments.owner;
  settings.daemon.is_detached = arguments.detach;
  std::map<std::string, std::string> places;
  if (arguments.config) places = apply_config_file(expand_user_path(*arguments.config), settings);
  for (const auto& flag : arguments.flags) {
    const Setting& setting = *flag.first;
    with_context("--" + setting.flag, [&] {
      setting.apply(settings, setting.type == Setting::Type::kPath ? expand_user_path(flag.second)
                                                                   : flag.second);
    });
    places.erase(setting.flag);
  }
  const auto check = [&] { check_socket(settings, arguments.only_check); };
  if (places.contains("socket")) {
    with_context(places["socket"] + ": socket", check);
  } else {
    check();
  }
  // Only these can fail to fit together.
  for (const char* flag : {"listen", "token-file", "tls-cert", "tls-key", "metrics"}) {
    if (!places.contains(flag)) continue;
    with_context(places[flag], [&] { settings.finish(); });
    return settings;
  }
  settings.finish();
  return settings;
}

void add_options(CLI::App& app, Arguments& arguments) {
  app.set_version_flag("--version", "tensord " TENSORD_VERSION);
  app.add_option("--config", arguments.config,
                 "A TOML file, whose keys are the flags below with _ for -. Flags win")
      ->type_name("FILE");
  app.add_flag("--check", arguments.only_check, "Only check the flags and the configuration");
  for (const Setting& setting : all_settings()) {
    const auto note = [&arguments, &setting](const std::string& value) {
      arguments.flags.emplace_back(&setting, value);
    };
    CLI::Option* const option =
        setting.type == Setting::Type::kSwitch
            ? app.add_flag_function(
                  "--" + setting.flag,
                  [note](std::int64_t count) { note(count > 0 ? "true" : "false"); }, setting.help)
            : app.add_option_function<std::string>("--" + setting.flag, note, setting.help)
                  ->type_name(setting.value_name);
    option->group(setting.heading);
  }
  // For the client library alone.
  app.add_flag("--detach", arguments.detach)->group("");
  app.add_option("--owner-pid", arguments.owner)->group("");
}

int run(int argc, char** argv) {
  CLI::App app(
      "Serves tensors in shared memory. Stopping keeps them for the next start on the same\n"
      "socket; `tensorctl shutdown --purge` frees them.",
      "tensord");
  Arguments arguments;
  add_options(app, arguments);
  Settings settings;
  try {
    app.parse(argc, argv);
    settings = settings_from(arguments);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const std::exception& error) {
    std::cerr << "tensord: " << error.what() << " (see tensord --help)\n";
    return 2;
  }

  try {
    if (!arguments.only_check) start(settings);
    return 0;
  } catch (const Error& error) {
    // Clients that race to start a daemon are all content with whichever wins.
    if (arguments.detach && error.code() == ErrorCode::kAlreadyExists) return 0;
    throw;
  }
}

}  // namespace
}  // namespace tensord::server

int main(int argc, char** argv) {
  try {
    return tensord::server::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "tensord: " << error.what() << '\n';
    return 1;
  }
}
