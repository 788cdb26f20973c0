#include "server/host/instance.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "core/fail.h"
#include "core/names.h"
#include "os/file_lock.h"
#include "os/socket.h"

namespace tensord::server {
namespace {

namespace fs = std::filesystem;

Fd lock_exclusively(const std::string& path, const std::string& socket) {
  while (true) {
    Fd fd = open_file(path, O_RDWR | O_CREAT | O_NOFOLLOW);
    if (!try_lock_byte(fd.get(), 0, Sharing::kExclusive)) {
      fail(ErrorCode::kAlreadyExists, "another daemon is running on ", quote(socket), " and holds ",
           quote(path));
    }
    // A daemon that was purging may have removed the file since we opened it.
    if (stat_file(fd.get()).st_nlink > 0) return fd;
  }
}

}  // namespace

void admit(const std::string& path, std::optional<gid_t> group) {
  if (group && chown(path.c_str(), static_cast<uid_t>(-1), *group) != 0) {
    fail_os("cannot give ", quote(path), " to group ", *group);
  }
  if (chmod(path.c_str(), group ? 0660 : 0600) != 0)
    fail_os("cannot set the mode of ", quote(path));
}

Instance::Instance(std::string socket, std::optional<gid_t> group)
    : socket_(std::move(socket)), group_(group) {
  const fs::path path(socket_);
  std::error_code error;
  if (fs::create_directories(path.parent_path(), error) && group) {
    admit(path.parent_path(), group);
    fs::permissions(path.parent_path(), static_cast<fs::perms>(0750), error);
  }
  const fs::path folder = error ? fs::path() : fs::canonical(path.parent_path(), error);
  if (error) throw os_error(error.value(), "cannot create the folder of " + quote(socket_));
  for (const std::string& taken : {socket_, fd_socket_path(socket_)}) {
    const fs::file_status status = fs::symlink_status(taken, error);
    if (fs::exists(status) && !fs::is_socket(status)) {
      fail_invalid(quote(taken), " exists and is not a socket; choose another path");
    }
  }
  name_ = "tensord-" +
          format_hex(stable_hash(str_cat(geteuid(), ":", (folder / path.filename()).string())));
  state_folder_ = str_cat(kShmFolder, "/", name_);

  socket_lock_ = lock_exclusively(lock_file_path(socket_), socket_);
  if (connect_to(socket_, SOCK_STREAM, Deadline(kNoWait))) {
    fail_invalid("another program listens on ", quote(socket_), "; choose another path");
  }
  admit(lock_file_path(socket_), group_);
  make_private_directory(state_folder_);
  state_lock_ = lock_exclusively(state_folder_ + "/lock", socket_);
}

std::string Instance::catalog_path(int generation) const {
  return str_cat(state_folder_, "/catalog", generation > 0 ? str_cat(".", generation) : "", ".db");
}

std::vector<int> Instance::catalog_generations() const {
  std::vector<int> generations;
  for (const fs::directory_entry& file : fs::directory_iterator(state_folder_)) {
    const std::string number = file.path().stem().extension().string() + ".";
    int generation = 0;
    std::from_chars(number.data() + 1, number.data() + number.size(), generation);
    if (file.path() == catalog_path(generation)) generations.push_back(generation);
  }
  std::sort(generations.begin(), generations.end());
  return generations;
}

std::vector<std::string> Instance::segment_paths() const {
  std::vector<std::string> paths;
  for (const fs::directory_entry& file : fs::directory_iterator(kShmFolder)) {
    if (file.path().filename().string().starts_with(name_ + "-")) paths.push_back(file.path());
  }
  return paths;
}

Fd Instance::listen(const std::string& path, int type) const {
  unlink(path.c_str());
  Fd listener = listen_on(path, type);
  admit(path, group_);
  return listener;
}

void Instance::purge() const {
  // The catalog goes first, so that a purge cut short leaves no name without its memory.
  std::error_code ignored;
  if (fs::exists(state_folder_, ignored)) {
    for (const int generation : catalog_generations())
      fs::remove(catalog_path(generation), ignored);
  }
  for (const std::string& path : segment_paths()) fs::remove(path, ignored);
  fs::remove_all(state_folder_, ignored);
  for (const std::string& path :
       {socket_, fd_socket_path(socket_), log_file_path(socket_), lock_file_path(socket_)}) {
    fs::remove(path, ignored);
  }
}

}  // namespace tensord::server
