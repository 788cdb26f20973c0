#include "server/host/upkeep.h"

#include <fcntl.h>
#include <unistd.h>

#include "core/fail.h"
#include "os/program.h"
#include "os/socket.h"
#include "server/host/log.h"

namespace tensord::server {
namespace {

constexpr std::size_t kLongestNotedPath = 800;  // Clients read the first KiB of the note.

bool is_missing(const std::string& path) { return access(path.c_str(), F_OK) != 0; }

std::string restart_note_for(const DaemonOptions& options) {
  if (!options.is_detached) return "";
  std::string note = pid_namespace() + "\n";
  if (options.owner) note += str_cat("--owner-pid=", *options.owner, "\n");
  if (options.memory_limit) note += str_cat("--memory-limit=", *options.memory_limit, "B\n");
  const std::string& data = options.data.path;
  if (!data.empty() && data.size() < kLongestNotedPath && data.find('\n') == std::string::npos)
    note += str_cat("--data-dir=", data, "\n");
  return note;
}

}  // namespace

void log_to_file(const std::string& path) {
  constexpr off_t kMostKept = 1 << 20;
  const Fd log = open_file(path, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW);
  if (stat_file(log.get()).st_size > kMostKept && ftruncate(log.get(), 0) != 0)
    fail_os("cannot empty ", quote(path));
  dup2(log.get(), STDERR_FILENO);
}

Upkeep::Upkeep(Instance& instance, const DaemonOptions& options, std::function<void()> listen)
    : instance_(instance),
      listen_(std::move(listen)),
      restart_path_(instance.state_folder() + kRestartFile),
      restart_note_(restart_note_for(options)) {
  if (!is_missing(restart_path_) && read_small_file(restart_path_) != restart_note_)
    unlink(restart_path_.c_str());
  attempt(&Upkeep::restore_state_files, state_failure_);
  listen_();
}

bool Upkeep::restore() {
  if (!is_superseded_) attempt(&Upkeep::restore_state_files, state_failure_);
  if (!is_superseded_) attempt(&Upkeep::restore_socket_files, socket_failure_);
  return !is_superseded_;
}

bool Upkeep::end() {
  if (!is_superseded_) attempt(&Upkeep::restore_state_files, state_failure_);
  if (!is_superseded_) unlink(restart_path_.c_str());
  return !is_superseded_;
}

void Upkeep::restore_state_files() {
  try {
    instance_.restore_state_folder();
  } catch (const Error& error) {
    is_superseded_ = error.code() == ErrorCode::kAlreadyExists;
    throw;
  }
  if (restart_note_.empty()) return;
  const Fd note = open_file(restart_path_, O_WRONLY | O_CREAT);
  if (stat_file(note.get()).st_size == 0)
    write_at(note.get(), std::as_bytes(std::span(restart_note_)), 0);
}

void Upkeep::restore_socket_files() {
  const std::string& socket = instance_.socket();
  instance_.restore_socket_folder();
  if (!restart_note_.empty() && is_missing(log_file_path(socket)))
    log_to_file(log_file_path(socket));
  if (!is_missing(socket) && !is_missing(fd_socket_path(socket))) return;
  check_socket_place(socket);
  listen_();
  log_line(LogLevel::kWarning, "put back the socket ", quote(socket), ", which was removed");
}

void Upkeep::attempt(void (Upkeep::*step)(), std::string& last_failure) {
  try {
    (this->*step)();
    last_failure.clear();
  } catch (const std::exception& error) {
    if (std::exchange(last_failure, error.what()) != error.what())
      log_line(LogLevel::kError, error.what());
  }
}

}  // namespace tensord::server
