// What a restarted daemon needs to know, in SQLite. Each change is one transaction, which outlives
// the daemon's death. It is on the same tmpfs as the segments, so it need not outlive the machine.
#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "server/catalog/records.h"
#include "server/catalog/sqlite.h"
#include "server/host/mutex.h"

namespace tensord::server {

class CatalogFile;

// Thread-safe. A change that throws has not happened.
class Catalog {
 public:
  static constexpr std::uint64_t kFormat = 1;
  static constexpr std::uint64_t kRememberedRequests = 65536;
  static constexpr std::size_t kRememberedNames = 65536;

  // `snapshot` is what read_catalog() found in the file, or else what to start a new one with.
  Catalog(const std::string& path, const Snapshot& snapshot);
  ~Catalog();

  std::uint64_t store_id() const noexcept { return store_id_; }

  std::uint64_t revision();

  void add_segment(const SegmentRecord& segment);
  void remove_segment(shm::SegmentId id);

  void add_pin(const PinRecord& pin);
  void remove_pin(const PinRecord& pin);

  // One name's part in a change.
  struct Rebinding {
    std::string_view name;
    std::uint64_t replaced = 0;            // The revision of the entry to remove, or 0.
    const EntryRecord* entry = nullptr;    // The entry to add, if any.
    std::optional<Unbinding> unbinding{};  // Of the removed one, without its name and revision.
    bool has_own_revision =
        false;                    // The entry comes back, and is stored under the one that it had.
    bool was_sealed = false;      // Of the removed one.
    bool keeps_replaced = false;  // As an earlier version.
    std::vector<std::uint64_t> dropped_versions{};  // Earlier ones.
  };

  // Gives each the next revision, under which its entry is stored, and remembers the request.
  // Returns the last revision.
  std::uint64_t change(std::span<const Rebinding> rebindings, RequestId request);

  // Goes on from a later revision.
  void skip_to(std::uint64_t revision);

  // Above every version that the name's earlier tensors had. It is 0 for a new name until
  // kRememberedNames names have been unbound: those are then forgotten, and count for every name.
  std::uint64_t first_version(std::string_view name);

  // The revision that a recent request made.
  std::optional<std::uint64_t> revision_made_by(RequestId request);

 private:
  std::vector<Unbinding> unbindings_of(std::span<const Rebinding> rebindings,
                                       std::uint64_t revision) const TENSORD_REQUIRES(mutex_);
  void remember(std::uint64_t revision, RequestId request) TENSORD_REQUIRES(mutex_);
  void remember(const Unbinding& unbinding) TENSORD_REQUIRES(mutex_);
  std::uint64_t first_version_of(std::uint64_t name_hash) const TENSORD_REQUIRES(mutex_);

  Mutex mutex_;
  std::unique_ptr<CatalogFile> file_;
  std::uint64_t store_id_;
  std::uint64_t revision_ TENSORD_GUARDED_BY(mutex_) = 0;
  std::uint64_t entry_sum_ TENSORD_GUARDED_BY(mutex_) = 0;  // See Progress.
  // By revision % kRememberedRequests.
  std::vector<RequestId> requests_ TENSORD_GUARDED_BY(mutex_);
  std::unordered_map<RequestId, std::uint64_t> revisions_ TENSORD_GUARDED_BY(mutex_);
  // By the name's hash.
  std::unordered_map<std::uint64_t, std::uint64_t> first_versions_ TENSORD_GUARDED_BY(mutex_);
};

}  // namespace tensord::server
