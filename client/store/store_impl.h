// The daemon's calls in the library's own types. Nothing above this file sees a protobuf message.
#pragma once

#include <tensord/store.h>

#include <atomic>
#include <map>
#include <memory>
#include <span>

#include "client/rpc/daemon_link.h"
#include "client/store/dropped_storages.h"
#include "client/store/extras.h"
#include "client/store/recent_slabs.h"
#include "core/contents.h"
#include "core/fail.h"
#include "core/retention.h"
#include "shm/segment.h"

namespace tensord::internal {

// What a name stands for, mapped into this process.
struct Attached {
  EntryKind kind = EntryKind::kTensor;
  std::uint64_t revision = 0;
  std::shared_ptr<const shm::Segment> segment{};
  Contents contents{};
  std::optional<std::string> packed{};  // Those of an opened bundle instead, for PackedContents.

  // Refuses contents that reach outside the segment.
  void check() const;
};

// Writable storages without a name, mapped into this process.
struct Allocated {
  std::shared_ptr<const shm::Segment> segment;
  std::vector<Storage> storages;
  bool is_reused = false;  // This mapping has been filled before.
};

// One that is ready for its name.
struct NewTensor {
  std::string_view name;
  const Allocated& allocated;
  const Contents& contents;
};

// Where new storages go.
struct Place {
  Device device{};
  CudaSharing sharing = CudaSharing::kDefault;
  bool atomic = false;
  std::optional<std::uint64_t> undo_bytes{};

  friend bool operator==(const Place&, const Place&) = default;
};

// From the options of any call that makes a tensor or a bundle.
template <typename Options>
Place place_for(const Device& device, const Options& options) {
  if (options.undo_bytes && !options.atomic)
    fail_invalid("undo_bytes is only for an atomic tensor");
  if (options.undo_bytes == 0U) fail_invalid("undo_bytes must be positive, or left out");
  if (options.atomic && device.is_cuda())
    fail(ErrorCode::kUnsupported, "only a tensor in host memory can be atomic");
  return {device, options.cuda_sharing, options.atomic, options.undo_bytes};
}

// From those of publish(), stage() or load().
template <typename Options>
RetentionChange retention_for(const Options& options) {
  return {options.keep ? std::optional(checked_keep(*options.keep)) : std::nullopt, options.persist,
          options.evictable};
}

enum class Initial { kZeros, kAnything };

// Thread-safe.
class StoreImpl {
 public:
  StoreImpl(std::string socket, Timeout timeout) : link_(std::move(socket), timeout) {
    link_.run_before_each_call([this] {
      recent_.forget_unused();
      dropped_->forget_expired();
    });
  }
  StoreImpl(const StoreImpl&) = delete;
  StoreImpl& operator=(const StoreImpl&) = delete;
  virtual ~StoreImpl() = default;

  const std::string& socket() const noexcept { return link_.socket(); }

  // Whether it is private_store(), which has no daemon.
  bool is_private() const noexcept { return socket().empty(); }

  client::DaemonLink& link() noexcept { return link_; }

  // Ends a daemon that this store owns.
  virtual void close() {}

  void ping(bool patient);
  Attached create(std::string_view name, const Layout& layout, const CreateOptions& options);
  Attached create_channel(Name name, const Contents& one_slot, const ChannelOptions& options);
  Attached create_table(Name name, const TableSpec& spec);

  // Returns how many bytes of each of the table's regions have memory, which is at least `needed`.
  std::vector<std::uint64_t> grow_table(const shm::Segment& segment,
                                        std::span<const std::uint64_t> needed);

  // Without a kind, for an unnamed tensor.
  virtual Allocated allocate(std::optional<EntryKind> kind, std::span<const std::uint64_t> sizes,
                             const Place& place, Initial initial);

  // As allocate() for each of several named tensors, which need not be zeros, but in fewer calls.
  std::vector<Allocated> allocate_tensors(std::span<const std::uint64_t> sizes, const Place& place);

  // A file that has this range of the segment's data area, at the same place as the segment's own.
  virtual Fd open_data(const shm::Segment& segment, std::uint64_t offset, std::uint64_t size);

  std::uint64_t commit(std::string_view name, EntryKind kind, const Allocated& allocated,
                       const Contents& contents, bool overwrite,
                       std::optional<std::uint64_t> if_revision, const RetentionChange& retention);

  void commit_many(std::span<const NewTensor> tensors, bool overwrite);

  Attached open(std::string_view address, MapMode access, std::uint64_t newer_than, Timeout timeout,
                std::optional<std::uint64_t> version = {});
  // What is not a tensor has only its kind.
  std::vector<Attached> open_many(std::span<const std::string> addresses, MapMode access,
                                  Timeout timeout);
  void remove(std::string_view name, std::optional<std::uint64_t> if_revision);

  // For a valid NAME or NAME:KEY.
  bool contains(std::string_view address);

  // All of them, or just the first `limit`.
  std::vector<Entry> list(std::string_view prefix, std::uint32_t limit = 0);

  void watch(std::string_view prefix, const std::function<bool(const Event&)>& on_event,
             const std::function<void()>& on_ready);
  Status status();
  LockReport locks(std::string_view prefix);
  std::vector<Holder> holders();
  void shutdown(bool purge);

 private:
  // An allocation, and the extras that came with it in its segment, which is `mapped`.
  struct Granted {
    Allocated allocated;
    std::shared_ptr<const shm::Segment> mapped;
    std::vector<Storage> extras;
  };

  // An extra if there is one, and otherwise what a call brings.
  Granted allocate_anew(std::optional<EntryKind> kind, std::span<const std::uint64_t> sizes,
                        const Place& place, Initial initial);

  Granted request_memory(std::optional<EntryKind> kind, std::span<const std::uint64_t> sizes,
                         const Place& place, Initial initial,
                         std::span<const std::uint64_t> extra_sizes);

  // Nothing if the memory is gone already.
  template <typename Message>
  std::optional<Attached> attach_entry(Message& entry, MapMode access);

  // For a call that returns a new thing, or the one that has the name already.
  template <typename Response, typename Request>
  Attached create_or_open(const char* method, Request& request, double bytes);

  std::shared_ptr<const shm::Segment> current_slab(const std::string& place);

  client::DaemonLink link_;
  client::RecentSlabs recent_;
  client::Extras extras_;
  const std::shared_ptr<client::DroppedStorages> dropped_ =
      std::make_shared<client::DroppedStorages>();
  // Whether the last open() outside a slab had to map its segment. If so, the next asks for a
  // delivery, which would only slow down a process that opens what it has mapped already.
  std::atomic<bool> wants_delivery_{false};
  // Where this process's small tensors have gone last: named ones, and unnamed ones in each place.
  // Under fork_mutex().
  std::map<std::string, std::weak_ptr<const shm::Segment>> slabs_;
  std::uint32_t slab_generation_ = 0;
};

// Refuses another kind, and says how to open that.
void check_kind(const Attached& attached, EntryKind wanted, std::string_view name);

// This process's session. One ordinarily ends with the last tensor of its store, but a sender may
// drop what it has sent, and must still be seen to live. So this one lasts until a purge.
shm::SessionId lasting_session(const StoreImpl& store, const shm::Segment& segment);

inline Layout layout_of(const Placement& placement) {
  return {placement.dtype, placement.shape, placement.strides, placement.offset};
}

// Runs `body`. An error that leaves it begins with the operation and the name.
template <typename Body>
decltype(auto) operation(std::string_view verb, Name subject, const Body& body) {
  return with_context(
      [&] { return subject ? str_cat(verb, " ", quote(*subject)) : std::string(verb); }, body);
}

}  // namespace tensord::internal
