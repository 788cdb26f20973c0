#pragma once

#include <tensord/bundle.h>
#include <tensord/channel.h>
#include <tensord/cuda.h>
#include <tensord/entry_kind.h>
#include <tensord/tensor.h>

#include <chrono>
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

struct CreateOptions {
  Device device{};
  Scalar fill{};
  bool exist_ok = false;  // Open a tensor of that name, dtype, shape and device if there is one.
  CudaSharing cuda_sharing = CudaSharing::kDefault;
};

// Where a tensor's elements are in a storage. Strides and the offset count elements.
struct Placement {
  DType dtype = DType::kFloat32;
  Shape shape;
  Strides strides;
  std::int64_t offset = 0;
};

struct PutOptions {
  std::optional<Device> device{};  // By default the source's.
  std::optional<DType> dtype{};    // Converts as copy_ does.
  // Makes the tensor this view of the copied bytes, and not the contiguous copy itself.
  std::optional<Placement> placement{};
  bool overwrite = false;  // Rebind the name. Holders of the old tensor keep it.
  CudaSharing cuda_sharing = CudaSharing::kDefault;
};

struct OpenOptions {
  bool readonly = false;
  Timeout timeout = kNoWait;  // How long to wait for the name to appear.
};

struct BundleOptions {
  std::uint64_t newer_than = 0;
  Timeout timeout = kNoWait;  // How long to wait for the name, or for a newer version.
  bool readonly = true;
};

// What is left unset is 8 slots and kBlock for a new channel, and anything for an existing one.
struct ChannelOptions {
  std::optional<std::int64_t> slots{};
  std::optional<Overflow> overflow{};
};

// A member that is any view of one of its bundle's storages. Members of one storage are tied: they
// share its bytes, lock and version.
struct PlacedMember {
  std::string key;
  std::size_t storage = 0;  // An index.
  Placement placement;
};

struct StageOptions {
  Device device{};
  Metadata metadata{};
  // commit() throws Conflict unless this is the current version. 0 stands for no bundle.
  std::optional<std::uint64_t> if_version{};
  CudaSharing cuda_sharing = CudaSharing::kDefault;
};

struct PublishOptions {
  std::optional<Device> device{};  // By default the sources', if they are all on one.
  Metadata metadata{};
  std::optional<std::uint64_t> if_version{};  // As in StageOptions.
  std::optional<DType> dtype{};  // Converts the floating-point tensors. The others keep theirs.
  CudaSharing cuda_sharing = CudaSharing::kDefault;
};

struct LoadOptions {
  Device device{};
  // Converts a .npy file, or a bundle's floating-point tensors. The others keep their dtypes.
  std::optional<DType> dtype{};
  // Told of each entry that is skipped. By default that goes to the standard error.
  std::function<void(const std::string&)> on_warning{};
  std::function<void(std::uint64_t bytes_read, std::uint64_t bytes_in_all)> on_progress{};
  CudaSharing cuda_sharing = CudaSharing::kDefault;
};

struct PullOptions {
  std::string token_file{};  // Without one, the token is $TENSORD_TOKEN.
  // The authorities to trust, in PEM format; by default the system's. Only a loopback address
  // without this file is reached in plain text.
  std::string tls_ca_file{};
  Device device{};
  CudaSharing cuda_sharing = CudaSharing::kDefault;
  std::function<void(std::uint64_t bytes_read, std::uint64_t bytes_in_all)> on_progress{};
  std::function<void(const std::string&)> on_warning{};  // Told why follow() must try again.
};

enum class EventType { kCreated = 1, kPublished = 2, kDeleted = 3 };

struct Event {
  EventType type = EventType::kCreated;
  std::string name;
  std::uint64_t revision = 0;  // For a publication, the bundle's version.
};

struct Entry {
  std::string name;
  EntryKind kind = EntryKind::kTensor;
  std::uint64_t nbytes = 0;
  std::uint64_t member_count = 0;  // 1 for a tensor, and a channel's fields.
  DType dtype = DType::kFloat32;   // These two are for a tensor.
  Shape shape;
  std::string device;  // "cpu", or a GPU's UUID.
  bool lost = false;   // Its memory on a GPU went with an earlier daemon.
};

struct GpuStatus {
  std::string uuid;
  std::string name;  // The model.
  std::uint64_t limit_bytes = 0;
  std::uint64_t used_bytes = 0;
};

// Apart from `gpus`, the bytes are those of host memory.
struct Status {
  std::string version;  // The daemon's release.
  std::int64_t pid = 0;
  std::uint64_t limit_bytes = 0;
  std::uint64_t used_bytes = 0;      // All that is named or mapped, locks and slabs included.
  std::uint64_t unnamed_bytes = 0;   // Of that: unnamed, staged, or deleted but still mapped.
  std::uint64_t stranded_bytes = 0;  // Of that: left by deleted tensors in slabs that live on.
  std::uint64_t pooled_bytes = 0;    // Besides that: kept briefly for reuse.
  std::uint64_t tensor_count = 0;
  std::uint64_t bundle_count = 0;
  std::uint64_t channel_count = 0;
  std::uint64_t segment_count = 0;
  std::vector<GpuStatus> gpus;      // Those that the daemon sees.
  std::uint64_t deleted_bytes = 0;  // The part of unnamed_bytes that had a name.
  std::uint64_t store_id = 0;       // Differs between daemons, and lasts until a purge.
};

// One holder's lock on a tensor, or on members of a bundle.
struct HeldLock {
  std::string name;
  std::string key;  // For a bundle: one of those members.
  std::uint64_t storage_count = 0;
  bool write = false;
  std::string holder;  // For people, such as: pid 4711 ("trainer").
  std::chrono::seconds held_for{};
};

// Both lists are in the order of the names, and end after 1,000 items.
struct LockReport {
  std::vector<HeldLock> held;
  std::vector<std::string> torn;  // NAME or NAME:KEY.
  bool truncated = false;
};

// A connection to a daemon. If the daemon restarts, calls wait for it and are applied once.
class TENSORD_API Store {
 public:
  Store(const Store&) = default;  // With no move, so that no handle is ever empty.
  Store& operator=(const Store&) = default;
  ~Store() = default;

  const std::string& socket() const noexcept;

  // On return the memory exists: touching it cannot fail.
  Tensor create(Name name, const Shape& shape, DType dtype = DType::kFloat32,
                const CreateOptions& options = {}) const;

  // Copies `source` in. The name appears only once all of it is there.
  Tensor put(Name name, const Operand& source, const PutOptions& options = {}) const;

  // Takes "NAME", or "NAME:KEY" for a bundle's member. Throws NotFound, or Timeout after a wait.
  Tensor open(std::string_view name, const OpenOptions& options = {}) const;

  // The tensor behind Tensor::make_reference(). Later claims work while anything else keeps it.
  Tensor claim(const std::string& reference) const;
  Bundle claim_bundle(const std::string& reference) const;
  Channel claim_channel(const std::string& reference) const;

  // Deletes a name. Its holders keep the memory until the last of them has gone.
  void remove(std::string_view name) const;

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

  // The bundle of that name. If there is none, one of the racing callers runs its `publish`, which
  // must publish the name, while the others wait. If that throws or dies, another takes over.
  Bundle get_or_publish(std::string_view name, const std::function<void()>& publish,
                        Timeout timeout = kForever) const;

  // Creates a channel whose messages are one tensor, or several. If the name is a channel already,
  // these open it, and throw AlreadyExists if it differs.
  Channel channel(Name name, const Shape& shape, DType dtype,
                  const ChannelOptions& options = {}) const;
  Channel channel(Name name, const std::vector<MemberSpec>& fields,
                  const ChannelOptions& options = {}) const;

  // Opens one. The timeout is how long to wait for the name to appear.
  Channel channel(std::string_view name, Timeout timeout = kNoWait) const;

  // Reports each change to a name with the prefix, in order, until `on_event` returns false. No
  // change after `on_ready` is missed silently: falling far behind throws Conflict.
  void watch(std::string_view prefix, const std::function<bool(const Event&)>& on_event,
             const std::function<void()>& on_ready = {}) const;

  // Creates or replaces the name from a file or a model's folder, atomically, and returns its
  // version. A .npy file is a tensor; safetensors, .npz and HDF5 are bundles. The content decides.
  std::uint64_t load(std::string_view name, const std::string& path,
                     const LoadOptions& options = {}) const;

  // Writes a bundle or a tensor under its read locks, in the format of the path's extension, else
  // as safetensors. The file is replaced whole or not at all.
  void save(std::string_view name, const std::string& path) const;

  // Copies a tensor or a bundle from the daemon at "HOST:PORT", verifies it, creates or replaces
  // the name atomically, and returns its version here. A pull that fails changes nothing.
  std::uint64_t pull(std::string_view name, std::string_view from,
                     const PullOptions& options = {}) const;

  // Pulls now and after each change there, until `on_version` returns false. It outlasts either
  // daemon's restart, and keeps the copy while the name is missing there.
  void follow(std::string_view name, std::string_view from,
              const std::function<bool(std::uint64_t)>& on_version,
              const PullOptions& options = {}) const;

  Status status() const;

  // Who holds the locks of the names with the prefix, or of exactly NAME:KEY. It may be out of date
  // on return.
  LockReport locks(std::string_view prefix = {}) const;

  // An empty round trip.
  void ping() const;

  // Returns once the daemon has stopped. Without `purge`, the next daemon on this socket serves the
  // tensors again.
  void shutdown(bool purge = false) const;

  // Stops and purges a temporary store now, if this process made it. Otherwise does nothing.
  void close() const;

 private:
  friend struct internal::Access;
  explicit Store(std::shared_ptr<internal::StoreImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::StoreImpl> impl_;
};

// Whether the file is a PyTorch checkpoint, which load() and save() leave to the Python package.
TENSORD_API bool needs_python_to_load(const std::string& path);
TENSORD_API bool needs_python_to_save(const std::string& path);

struct ConnectOptions {
  // How long a call waits for a daemon that is restarting or does not answer. Large allocations and
  // calls with a timeout of their own get that much longer.
  Timeout timeout = std::chrono::seconds(10);
  bool start_daemon = true;  // Whether this user's own daemon may be started.
};

// Connects to `socket`, else $TENSORD_SOCKET, else /run/tensord/tensord.sock if it exists, else
// this user's own daemon. Only that last one is started if it is not running; for the others, a
// missing daemon is Unavailable at once.
TENSORD_API Store connect(const std::string& socket = {}, const ConnectOptions& options = {});

struct TemporaryOptions {
  std::string memory_limit{};  // Such as "1GiB". Empty is the daemon's default.
};

// Starts a private daemon, which other processes reach by socket(). It is stopped and purged when
// the last handle from this store is destroyed, or when this process ends, however it ends.
TENSORD_API Store temporary(const TemporaryOptions& options = {});

}  // namespace tensord
