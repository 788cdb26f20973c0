#include "client/store/private_store.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/bundle/bundle_impl.h"
#include "client/store/pinned_memory.h"
#include "client/table/batch.h"
#include "client/table/table_impl.h"
#include "os/random.h"

namespace tensord::internal {
namespace {

// Zeros, which take no memory yet.
Fd memory_file(std::uint64_t size) {
  Fd file(memfd_create("tensord", MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), static_cast<off_t>(size)) != 0)
    fail_os("cannot allocate ", format_bytes(size));
  return file;
}

// A segment that is not mapped yet.
struct SegmentFile {
  explicit SegmentFile(std::span<const std::uint64_t> sizes) {
    std::uint64_t end = 0;
    for (const std::uint64_t size : sizes) {
      const std::uint64_t offset = round_up(end, kStorageAlignment);
      if (size > kMaxBytes - offset || storages.size() == shm::kMaxLocks)
        fail_invalid("it is too large");
      storages.push_back({static_cast<std::uint32_t>(storages.size()), offset, size});
      end = offset + size;
    }
    header = shm::make_header(random_u64() | 1, static_cast<std::uint32_t>(sizes.size()), end);
    file = memory_file(shm::file_bytes(header));
    write_at(file.get(), bytes_of(header), 0);
  }

  // No name stands for it, and whoever polls stale() must not take it for current.
  explicit SegmentFile(const shm::TableLayout& table)
      : header(shm::make_header(random_u64() | 1, table.lock_count(), table.data_bytes())),
        file(memory_file(shm::file_bytes(header))) {
    header.format_version = shm::kTableFormat;
    header.retired = shm::kDeleted;
    write_at(file.get(), bytes_of(header), 0);
  }

  std::vector<Storage> storages;
  shm::Header header;
  Fd file;
};

class PrivateStore final : public StoreImpl {
 public:
  // Never destroyed. A forked child shares its memory, and so its locks.
  static std::shared_ptr<PrivateStore> get() {
    static constinit std::shared_ptr<PrivateStore>* store = nullptr;
    const std::lock_guard lock(fork_mutex());
    if (store == nullptr) store = new std::shared_ptr(std::make_shared<PrivateStore>());
    return *store;
  }

  PrivateStore() : StoreImpl("", kNoWait) {}

  std::shared_ptr<const shm::Segment> map(const SegmentFile& segment, MapMode access) const {
    return client::make_pinnable(
        {segment.file.get(), shm::SegmentKey{segment.header.id}, access, liveness_});
  }

  Allocated allocate(std::optional<EntryKind> /*kind*/, std::span<const std::uint64_t> sizes,
                     const Place& place, Initial /*initial*/) override {
    if (place.device.is_cuda()) {
      fail(ErrorCode::kUnsupported,
           "what pickle loaded is in no store, so it has no GPU; use "
           "store.tensor(x, device=...)");
    }
    const SegmentFile segment(sizes);
    if (const int error =
            posix_fallocate(segment.file.get(), static_cast<off_t>(segment.header.data_offset),
                            static_cast<off_t>(segment.header.data_bytes)))
      throw os_error(error, "cannot allocate " + format_bytes(segment.header.data_bytes));
    return {map(segment, MapMode::kReadWrite), segment.storages};
  }

  // A copy, since keeping each segment's descriptor would use up the process's.
  Fd open_data(const shm::Segment& segment, std::uint64_t offset, std::uint64_t size) override {
    Fd file = memory_file(segment.data_offset() + segment.data().size() + page_bytes());
    write_at(file.get(), segment.data().subspan(offset, size), segment.data_offset() + offset);
    return file;
  }

 private:
  std::shared_ptr<shm::Liveness> liveness_ = std::make_shared<shm::Liveness>(memory_file(0));
};

Attached private_copy(EntryKind kind, std::uint64_t version, std::span<const Bytes> storages,
                      const std::vector<PlacedMember>& members, Metadata metadata) {
  std::vector<std::uint64_t> sizes;
  for (const Bytes bytes : storages) sizes.push_back(bytes.size());
  const SegmentFile segment(sizes);
  // No name stands for this copy, and whoever polls stale() must not take it for current.
  if (kind == EntryKind::kBundle)
    write_at(segment.file.get(), bytes_of(shm::kDeleted), offsetof(shm::Header, retired));
  for (std::size_t i = 0; i < storages.size(); ++i)
    write_at(segment.file.get(), storages[i],
             segment.header.data_offset + segment.storages[i].byte_offset);
  Attached copy{kind,
                version,
                PrivateStore::get()->map(segment, MapMode::kReadOnly),
                {{}, std::move(metadata)}};
  for (const PlacedMember& member : members) {
    if (member.storage >= sizes.size()) fail_invalid("there is no storage ", member.storage);
    copy.contents.members.push_back(
        {member.key, segment.storages[member.storage], layout_of(member.placement)});
  }
  copy.check();
  return copy;
}

}  // namespace

Tensor private_tensor(Bytes storage, const Placement& placement) {
  Attached copy = private_copy(EntryKind::kTensor, 0, {&storage, 1}, {{"", 0, placement}}, {});
  return make_tensor(PrivateStore::get(), std::move(copy.segment), "",
                     std::move(copy.contents.members[0]));
}

Bundle private_bundle(std::string_view name, std::uint64_t version, std::span<const Bytes> storages,
                      const std::vector<PlacedMember>& members, Metadata metadata) {
  return make_bundle(
      PrivateStore::get(), name,
      private_copy(EntryKind::kBundle, version, storages, members, std::move(metadata)));
}

Table private_table(std::string_view name, const Batch& rows, std::uint64_t capacity) {
  TableSpec spec{{rows.fields().begin(), rows.fields().end()}, capacity};
  for (const shm::NewValues& column : rows.columns())
    spec.room_bytes += column.bytes + column.lengths.size() * sizeof(std::int64_t);
  const SegmentFile segment{shm::TableLayout(spec)};
  const std::shared_ptr<PrivateStore> store = PrivateStore::get();
  const auto table = std::make_shared<TableImpl>(store, name, std::move(spec),
                                                 store->map(segment, MapMode::kReadWrite),
                                                 store->map(segment, MapMode::kReadOnly));
  if (const std::uint64_t count = rows.row_count(); count != 0) {
    // The file gets its pages as they are written.
    if (const auto needed = table->data.missing_room(rows.columns(), count))
      table->data.note_present(*needed);
    table->data.append(rows.columns(), count);
  }
  return Access::table(table);
}

}  // namespace tensord::internal
