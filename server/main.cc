// tensord: the command line.
#include <fcntl.h>
#include <grp.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <iostream>

#include "core/fail.h"
#include "server/daemon.h"
#include "shm/socket.h"

namespace tensord::server {
namespace {

struct Arguments {
  std::string socket;
  std::optional<gid_t> group;
  bool detach = false;
  DaemonOptions daemon;
};

gid_t parse_group(const std::string& name) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there are no threads yet
  if (const group* const known = getgrnam(name.c_str())) return known->gr_gid;
  gid_t number = 0;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), number);
  if (error != std::errc() || end != name.data() + name.size())
    fail_invalid("there is no group ", quote(name));
  return number;
}

// Leaves the caller's session, folder and descriptors. The standard error stays until we are ready,
// so the caller reads why a start failed, and sees end-of-file when there is no more to wait for.
void detach() {
  close_range(3, ~0U, 0);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there are no threads yet
  unsetenv("NOTIFY_SOCKET");  // It is the caller's.

  const pid_t child = fork();
  if (child < 0) fail_os("cannot fork");
  if (child > 0) _exit(0);
  if (setsid() < 0 || chdir("/") != 0) fail_os("cannot detach");
}

void log_to_file(const std::string& path) {
  const Fd log = open_file(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW);
  dup2(log.get(), STDERR_FILENO);
}

void start(const Arguments& arguments) {
  umask(0077);
  const std::string socket = shm::choose_socket(arguments.socket).path;
  if (arguments.detach) detach();
  spdlog::set_default_logger(spdlog::stderr_logger_mt("tensord"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
  const Instance instance(socket, arguments.group);
  Fd caller;
  if (arguments.detach) {
    caller = Fd(dup(STDERR_FILENO));
    log_to_file(shm::log_file_path(socket));
  }
  try {
    run_daemon(instance, arguments.daemon, [&caller] { caller = Fd(); });
  } catch (...) {
    if (caller) dup2(caller.get(), STDERR_FILENO);
    throw;
  }
}

void add_cuda_options(CLI::App& app, GpuOptions& gpu) {
  CLI::App& group = *app.add_option_group("CUDA");
  group
      .add_option_function<std::string>(
          "--cuda-memory-limit",
          [&](const std::string& size) {
            gpu.limit_bytes =
                with_context("--cuda-memory-limit", [&] { return parse_bytes(size); });
          },
          "The most to hand out on each GPU. Default: three quarters of it")
      ->type_name("SIZE");
  group
      .add_option_function<std::string>(
          "--cuda-sharing",
          [&](const std::string& way) {
            gpu.sharing = with_context("--cuda-sharing", [&] { return parse_cuda_sharing(way); });
          },
          "For tensors that do not say. Default: vmm where the GPU has it")
      ->type_name("vmm|ipc");
  group
      .add_option_function<int>(
          "--cuda-grace-ms", [&](int count) { gpu.grace = std::chrono::milliseconds(count); },
          "How long a dead client's kernels are presumed to run on. Default: 100")
      ->check(CLI::Range(0, 60'000));
  group.add_flag("--cuda-allow-mps", gpu.allow_mps,
                 "Use GPUs under MPS, where a killed client can corrupt the others");
}

void add_limit_options(CLI::App& app, Limits& limits) {
  CLI::App& group = *app.add_option_group("Limits");
  const auto add = [&group](const char* flag, std::size_t& value, const char* help) {
    group.add_option(flag, value, str_cat(help, ". Default: ", value))
        ->check(CLI::Range(4, 1'000'000'000).description(""))
        ->type_name("N");
  };
  add("--max-names", limits.names, "Tensors, bundles and channels");
  add("--max-waiting-calls", limits.waiting_calls, "Calls that wait for a name, and watches");
  add("--max-connections", limits.connections, "On both sockets together");
}

int run(int argc, char** argv) {
  Arguments arguments;
  CLI::App app(
      "Serves tensors in shared memory. Stopping keeps them for the next start on the same\n"
      "socket; `tensorctl shutdown --purge` frees them.",
      "tensord");
  app.set_version_flag("--version", "tensord " TENSORD_VERSION);
  app.add_option("--socket", arguments.socket,
                 "Where to listen. Default: $TENSORD_SOCKET, else /run/tensord/tensord.sock\n"
                 "if it exists, else a private path of this user's")
      ->type_name("PATH");
  app.add_option_function<std::string>(
         "--memory-limit",
         [&](const std::string& size) {
           arguments.daemon.memory_limit =
               with_context("--memory-limit", [&] { return parse_bytes(size); });
         },
         "The most memory to hand out, such as 8GiB. Default: three quarters of\n"
         "the least of /dev/shm, the cgroup's limit and RAM")
      ->type_name("SIZE");
  app.add_option_function<std::string>(
         "--group",
         [&](const std::string& name) {
           arguments.group = with_context("--group", [&] { return parse_group(name); });
         },
         "Also admit this group. Default: only this user")
      ->type_name("NAME");
  add_cuda_options(app, arguments.daemon.gpu);
  add_limit_options(app, arguments.daemon.limits);
  // For the client library alone.
  app.add_flag("--detach", arguments.detach)->group("");
  app.add_option("--owner-pid", arguments.daemon.owner)->group("");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const std::exception& error) {
    std::cerr << "tensord: " << error.what() << " (see tensord --help)\n";
    return 2;
  }

  try {
    start(arguments);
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
