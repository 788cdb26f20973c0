#include <tensord/settings.h>
#include <unistd.h>

#include <filesystem>

#include "client/access.h"
#include "client/store/launcher.h"
#include "client/store/store_impl.h"
#include "os/socket.h"

namespace tensord {
namespace {

// Owns its daemon. If this process dies instead, the daemon sees that and purges by itself.
class TemporaryStore final : public internal::StoreImpl {
 public:
  explicit TemporaryStore(const TemporaryOptions& options)
      : StoreImpl(client::make_socket_folder() + "/tensord.sock", ConnectOptions().timeout),
        arguments_{"--owner-pid", std::to_string(getpid())} {
    if (!options.memory_limit.empty())
      arguments_.push_back("--memory-limit=" + options.memory_limit);
  }

  ~TemporaryStore() override {
    try {
      close();
    } catch (const std::exception&) {  // Nobody is left to tell.
    }
  }

  void close() override {
    if (generation_ != fork_generation()) return;
    // A daemon that was killed has left its memory, and its lock file to show it.
    if (access(lock_file_path(socket()).c_str(), F_OK) == 0) {
      start();
      shutdown(true);
    }
    std::error_code ignored;
    std::filesystem::remove_all(std::filesystem::path(socket()).parent_path(), ignored);
  }

  void start() const { client::ensure_daemon(socket(), arguments_); }

 private:
  std::vector<std::string> arguments_;
  std::uint32_t generation_ = fork_generation();
};

}  // namespace

std::string_view version() noexcept { return TENSORD_VERSION; }

Store connect(const std::string& socket, const ConnectOptions& options) {
  return with_context("connect", [&] {
    const SocketChoice choice = choose_socket(socket);
    if (choice.is_per_user && options.start_daemon) client::ensure_daemon(choice.path, {});
    auto impl = std::make_shared<internal::StoreImpl>(choice.path, options.timeout);
    impl->ping(false);
    return internal::Access::store(std::move(impl));
  });
}

Store temporary(const TemporaryOptions& options) {
  return with_context("temporary", [&] {
    if (!options.memory_limit.empty()) parse_bytes(options.memory_limit);
    auto impl = std::make_shared<TemporaryStore>(options);
    impl->start();
    return internal::Access::store(std::move(impl));
  });
}

}  // namespace tensord
