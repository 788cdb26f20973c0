// The options of connect(), temporary() and a Store's calls.
#pragma once

#include <tensord/bundle.h>
#include <tensord/channel.h>
#include <tensord/cuda.h>
#include <tensord/pytorch_files.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace tensord {

struct ConnectOptions {
  // How long a call waits for a daemon that is restarting or does not answer. Large allocations and
  // calls with a timeout of their own get that much longer.
  Timeout timeout = std::chrono::seconds(10);
  bool start_daemon = true;  // Whether this user's own daemon may be started.
};

struct TemporaryOptions {
  std::string memory_limit{};  // Such as "1GiB". Empty is the daemon's default.
};

struct CreateOptions {
  Device device{};
  Scalar fill{};
  bool exist_ok = false;  // Open a tensor of that name, dtype, shape and device if there is one.
  CudaSharing cuda_sharing = CudaSharing::kDefault;
  // Every op and every write guard happens whole or not at all: a death, an interruption or an
  // exception undoes it. Only for host memory, of which an undo log takes as much again.
  bool atomic = false;
  // Makes that log smaller. A write that would change more is OutOfMemory, and changes nothing.
  std::optional<std::uint64_t> undo_bytes{};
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
  bool overwrite = false;  // Rebind the name. Holders of the old tensor can only read it.
  CudaSharing cuda_sharing = CudaSharing::kDefault;
  bool atomic = false;  // These two are as in CreateOptions.
  std::optional<std::uint64_t> undo_bytes{};
};

struct OpenOptions {
  bool readonly = false;
  Timeout timeout = kNoWait;  // How long to wait for the name to appear.
};

struct BundleOptions {
  std::uint64_t newer_than = 0;
  Timeout timeout = kNoWait;  // How long to wait for the name, or for a newer version.
  bool readonly = true;       // One that has keep, persist or evictable cannot be written.
  std::optional<std::uint64_t> version{};  // One that is kept, instead of the present one.
};

// What is left unset is 8 slots and kBlock for a new channel, and anything for an existing one.
struct ChannelOptions {
  std::optional<std::int64_t> slots{};
  std::optional<Overflow> overflow{};
  std::optional<bool> broadcast{};
};

// In place of a channel's fields: its messages are any tensors and text, of up to that many bytes.
struct FreeForm {
  explicit FreeForm(std::uint64_t bytes) noexcept : capacity(bytes) {}

  std::uint64_t capacity;
};

struct TableOptions {
  // Makes it a ring of that many rows, whose fields must be fixed. Unset, a new table grows, and an
  // existing one may have any capacity.
  std::optional<std::int64_t> capacity{};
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
  // These two are as in CreateOptions. The members have one lock and one version, and the outermost
  // write guard on any of them is a transaction over them all.
  bool atomic = false;
  std::optional<std::uint64_t> undo_bytes{};
  std::optional<std::int64_t> keep{};  // These three are as in PublishOptions.
  std::optional<bool> persist{};
  std::optional<bool> evictable{};
};

struct PublishOptions {
  std::optional<Device> device{};  // By default the sources', if they are all on one.
  Metadata metadata{};
  std::optional<std::uint64_t> if_version{};  // As in StageOptions.
  std::optional<DType> dtype{};               // As in LoadOptions.
  CudaSharing cuda_sharing = CudaSharing::kDefault;
  bool atomic = false;  // These two are as in StageOptions.
  std::optional<std::uint64_t> undo_bytes{};
  // These three stay with the name until a later call gives them again. With any but 1, false and
  // false, nobody can write to the bundle, so a version is always what was published.
  std::optional<std::int64_t> keep{};  // How many versions stay in memory, with the present one.
  // The daemon writes versions to its --data-dir in the background, and serves the last complete
  // one after a reboot. Only for host memory.
  std::optional<bool> persist{};
  // When memory is short and nobody maps it, the name may go. With `persist`, only its memory goes.
  std::optional<bool> evictable{};
};

struct LoadOptions {
  Device device{};
  // Converts a .npy file, or a bundle's floating-point tensors. The others keep their dtypes, as
  // do quantized weights and their scales.
  std::optional<DType> dtype{};
  // Told of whatever in the file is no part of its data, and is passed over. By default that goes
  // to the standard error.
  std::function<void(const std::string&)> on_warning{};
  std::function<void(std::uint64_t bytes_read, std::uint64_t bytes_in_all)> on_progress{};
  CudaSharing cuda_sharing = CudaSharing::kDefault;
  // Loads a PyTorch checkpoint in load()'s stead, and returns the version. Without it, one is
  // Unsupported.
  std::function<std::uint64_t(const std::vector<Shard>&)> load_pytorch{};
  // Keys to leave out, each with all that is under it. Without that, an entry that tensord cannot
  // keep is Unsupported.
  std::vector<std::string> skip{};
  bool atomic = false;  // These two are as in StageOptions.
  std::optional<std::uint64_t> undo_bytes{};
  std::optional<std::int64_t> keep{};  // These three are as in PublishOptions.
  std::optional<bool> persist{};
  std::optional<bool> evictable{};
  // As load_pytorch, for an Arrow or a Parquet file, which becomes a table.
  std::function<std::uint64_t()> load_table{};
};

struct SaveOptions {
  // "safetensors", "npy", "npz" or "hdf5". By default the path's ending decides.
  std::string format{};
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

}  // namespace tensord
