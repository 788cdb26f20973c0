#pragma once

#include <tensord/bundle.h>
#include <tensord/channel.h>
#include <tensord/latest.h>
#include <tensord/options.h>
#include <tensord/status.h>
#include <tensord/table.h>
#include <tensord/tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensord {
namespace internal {
class StoreImpl;
}  // namespace internal

// A named tensor lives until it is removed. An unnamed one lives until its last holder has gone.
using Name = std::optional<std::string_view>;
inline constexpr std::nullopt_t kUnnamed = std::nullopt;

// A connection to a daemon. If the daemon restarts, calls wait for it and are applied once.
class TENSORD_API Store {
 public:
  Store(const Store&) = default;  // With no move, so that no handle is ever empty.
  Store& operator=(const Store&) = default;
  ~Store() = default;

  const std::string& socket() const& noexcept;
  std::string socket() const&& { return socket(); }

  // On return the memory exists: touching it cannot fail.
  Tensor create(Name name, const Shape& shape, DType dtype = DType::kFloat32,
                const CreateOptions& options = {}) const;

  // Copies `source` in. The name appears only once all of it is there.
  Tensor put(Name name, const Operand& source, const PutOptions& options = {}) const;

  // Takes "NAME", or "NAME:KEY" for a bundle's member. Throws NotFound, or Timeout after a wait.
  Tensor open(std::string_view name, const OpenOptions& options = {}) const;

  // The same for up to 100,000 names, in their order, and far faster. put_many() binds all of its
  // names at one moment, or none, and open_many() looks all of its up at one moment.
  std::vector<Tensor> put_many(const std::vector<std::pair<std::string, Operand>>& sources,
                               const PutOptions& options = {}) const;
  std::vector<Tensor> open_many(const std::vector<std::string>& names,
                                const OpenOptions& options = {}) const;

  // The tensor behind Tensor::make_reference(). Later claims work while anything else keeps it.
  Tensor claim(const std::string& reference) const;
  Bundle claim_bundle(const std::string& reference) const;
  Channel claim_channel(const std::string& reference) const;
  Table claim_table(const std::string& reference) const;

  // Deletes a name, with its earlier versions and its file. Its holders keep the memory until the
  // last of them has gone.
  void remove(std::string_view name) const;

  // Whether there is such a NAME, of any kind, or such a NAME:KEY. It maps nothing. Only asking for
  // a key reads back a bundle that is only on disk.
  bool contains(std::string_view name) const;

  // In the byte order of the names.
  std::vector<Entry> list(std::string_view prefix = {}) const;

  Bundle bundle(std::string_view name, const BundleOptions& options = {}) const;
  StagedBundle stage(std::string_view name, const std::vector<MemberSpec>& members,
                     const StageOptions& options = {}) const;

  // The same with storages of these sizes in bytes, which Tensor::storage() reaches.
  StagedBundle stage_placed(std::string_view name, const std::vector<std::uint64_t>& storage_sizes,
                            const std::vector<PlacedMember>& members,
                            const StageOptions& options = {}) const;

  // Creates or replaces a bundle with copies, atomically, and returns its version. Sources that
  // overlap in memory become tied members.
  std::uint64_t publish(std::string_view name,
                        const std::vector<std::pair<std::string, Operand>>& tensors,
                        const PublishOptions& options = {}) const;

  // A bundle's versions that are kept, oldest first. The last is the present one.
  std::vector<std::uint64_t> versions(std::string_view name) const;

  // Publishes a kept version again, by default the one before the present one, without a copy.
  // Returns the new version, which is higher than any before.
  std::uint64_t rollback(std::string_view name,
                         std::optional<std::uint64_t> version = std::nullopt) const;

  // Waits until the present version of a bundle with `persist`, or a later one, is on disk, and
  // returns that. A full disk is OutOfMemory, and a read-only one PermissionDenied.
  std::uint64_t flush(std::string_view name, Timeout timeout = kForever) const;

  // The bundle of that name. If there is none, one of the racing callers runs its `publish`, which
  // must publish the name, while the others wait. If that throws or dies, another takes over.
  Bundle get_or_publish(std::string_view name, const std::function<void()>& publish,
                        Timeout timeout = kForever) const;

  // Follows a bundle on a thread, which calls `make(bundle)` for each version that it has time for.
  // That returns a shared_ptr or a unique_ptr to a new object. If it throws a std::exception, or
  // the store fails, the last good object stays, and `on_warning` or else the standard error is
  // told.
  template <typename Make>
  auto latest(std::string_view name, Make make,
              const std::function<void(const std::string&)>& on_warning = {}) const {
    using Object = typename std::invoke_result_t<Make&, const Bundle&>::element_type;
    return Latest<Object>(internal::AnyLatest(*this, name, std::move(make), on_warning));
  }

  // Creates a channel whose messages are one tensor, several, or free-form. If the name is a
  // channel already, these open it, and throw AlreadyExists if it differs.
  Channel channel(Name name, const Shape& shape, DType dtype,
                  const ChannelOptions& options = {}) const;
  Channel channel(Name name, const std::vector<MemberSpec>& fields,
                  const ChannelOptions& options = {}) const;
  Channel channel(Name name, FreeForm messages, const ChannelOptions& options = {}) const;

  // Opens one. The timeout is how long to wait for the name to appear.
  Channel channel(std::string_view name, Timeout timeout = kNoWait) const;

  // Creates a table. If the name is a table already, this opens it, and throws AlreadyExists if it
  // differs. A ring has all of its memory on return.
  Table table(Name name, const std::vector<Field>& fields, const TableOptions& options = {}) const;

  // Opens one. The timeout is how long to wait for the name to appear.
  Table table(std::string_view name, Timeout timeout = kNoWait) const;

  // Reports each change to a name with the prefix, in order, until `on_event` returns false. No
  // change after `on_ready` is missed silently: falling far behind throws Conflict.
  void watch(std::string_view prefix, const std::function<bool(const Event&)>& on_event,
             const std::function<void()>& on_ready = {}) const;

  // Creates or replaces the name from a file or a model's folder, atomically, and returns its
  // version. A .npy file is a tensor; safetensors, .npz and HDF5 are bundles. The content decides.
  std::uint64_t load(std::string_view name, const std::string& path,
                     const LoadOptions& options = {}) const;

  // Writes a bundle or a tensor under its read locks, in the format that the path's ending names,
  // else as safetensors. The file is replaced whole or not at all.
  void save(std::string_view name, const std::string& path, const SaveOptions& options = {}) const;

  // Copies a tensor or a bundle from the daemon at "HOST:PORT", verifies it, creates or replaces
  // the name atomically, and returns its version here. A pull that fails changes nothing.
  std::uint64_t pull(std::string_view name, std::string_view from,
                     const PullOptions& options = {}) const;

  // Pulls now and after each publication or locked write there, until `on_version` returns false.
  // It outlasts either daemon's restart, and keeps the copy while the name is missing there.
  void follow(std::string_view name, std::string_view from,
              const std::function<bool(std::uint64_t)>& on_version,
              const PullOptions& options = {}) const;

  Status status() const;

  // Who holds the locks of the names with the prefix, or of exactly NAME:KEY. It may be out of date
  // on return.
  LockReport locks(std::string_view prefix = {}) const;

  // Who maps what, and what unclaimed references keep: the largest 1,000, largest first.
  std::vector<Holder> holders() const;

  // An empty round trip.
  void ping() const;

  // Returns once the daemon has stopped. Without `purge`, the next daemon on this socket serves the
  // tensors again. What has `persist` is written to disk first, and stays there in either case.
  void shutdown(bool purge = false) const;

  // Stops and purges a temporary store now, if this process made it. Otherwise does nothing.
  void close() const;

 private:
  friend struct internal::Access;
  explicit Store(std::shared_ptr<internal::StoreImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::StoreImpl> impl_;
};

// Connects to `socket`, else $TENSORD_SOCKET, else the machine's daemon if it has one, else this
// user's own. Only that last one is started if it is not running. A daemon that does not admit this
// process is PermissionDenied, and one that is missing is Unavailable.
TENSORD_API Store connect(const std::string& socket = {}, const ConnectOptions& options = {});

// Starts a private daemon, which other processes reach by socket(). It is stopped and purged when
// the last handle from this store is destroyed, or when this process ends. If the daemon is killed
// too, its memory stays in /dev/shm.
TENSORD_API Store temporary(const TemporaryOptions& options = {});

}  // namespace tensord
