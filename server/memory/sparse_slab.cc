#include "server/memory/sparse_slab.h"

#include <algorithm>
#include <bit>

#include "core/fail.h"
#include "os/crash_point.h"

namespace tensord::server {
namespace {

using Bits = SparseSlab::Bits;

constexpr std::uint64_t kLargestTiny = 1 << 10;
constexpr std::uint64_t kTinyRegionBytes = kLargestTiny * shm::kSparseLocks;
constexpr std::uint64_t kTrimEveryBytes = 512 << 10;
constexpr std::uint64_t kMostUnfreeableBytes = 1 << 20;

constexpr std::chrono::seconds kExtraTime{2};

template <typename Visit>
void for_each_bit(const Bits& bits, const Visit& visit) {
  std::uint32_t first = 0;
  for (std::uint64_t word : std::bit_cast<shm::HoldBits>(bits)) {
    for (; word != 0; word &= word - 1) visit(first + std::countr_zero(word));
    first += 64;
  }
}

}  // namespace

SparseSlab::SparseSlab(const SegmentFiles& files, const SegmentRecord& record, bool is_adopted)
    : files_(files),
      header_(record.header),
      is_for_names_(record.kind == SegmentKind::kNamedSlab),
      resident_(shm::file_bytes(header_) / page_bytes(), is_adopted ? 1 : 0),
      users_(resident_.size()),
      next_{.other = kTinyRegionBytes} {
  std::fill_n(resident_.begin(), sparse_head_bytes() / page_bytes(), 1);
  std::fill_n(users_.begin(), sparse_head_bytes() / page_bytes(), 1);
  if (!is_adopted) {
    resident_bytes_ = empty_bytes();
    return;
  }
  next_.lock = shm::kSparseLocks;
  loose_ = unknown_.set();
  try {
    const Fd fd = files.open_existing(header_.id);
    const SlabHolds holds = read_holds(fd.get(), header_);
    freed_ = bits_from(holds.marks.freed);
    exposed_ = bits_from(holds.marks.exposed);
    resident_bytes_ = allocated_bytes(fd.get());
  } catch (const Error&) {  // Its names are reported as damaged.
    exposed_.set();
  }
}

std::uint64_t SparseSlab::empty_bytes() { return sparse_head_bytes() + page_bytes(); }

Storage SparseSlab::Cursor::advance(std::uint64_t bytes) {
  std::uint64_t& offset = bytes <= kLargestTiny ? tiny : other;
  return {lock++, std::exchange(offset, offset + round_up(bytes, kStorageAlignment)), bytes};
}

template <typename Visit>
void SparseSlab::for_pages(const Storage& storage, const Visit& visit) const {
  const std::uint64_t page = page_bytes();
  visit(cell_offset(storage.lock_index) / page);
  if (storage.byte_size == 0) return;
  const std::uint64_t start = header_.data_offset + storage.byte_offset;
  for (std::uint64_t i = start / page; i * page < start + storage.byte_size; ++i) visit(i);
}

SparseSlab::Plan SparseSlab::plan(std::span<const std::uint64_t> sizes,
                                  std::uint64_t most_bytes) const {
  Plan plan;
  if (unfreeable_bytes_ > kMostUnfreeableBytes) return plan;
  Cursor next = next_;
  std::vector<std::uint8_t> has_page = resident_;
  for (const std::uint64_t bytes : sizes) {
    if (next.lock == shm::kSparseLocks || bytes > kHostPacking.largest_packed) break;
    const Storage storage = next.advance(bytes);
    if (next.other > header_.data_bytes) break;
    const std::size_t before = plan.pages.size();
    for_pages(storage, [&](std::uint64_t page) {
      if (std::exchange(has_page[page], 1) == 0) plan.pages.push_back(page);
    });
    if (plan.pages.size() * page_bytes() > most_bytes) {
      plan.pages.resize(before);
      break;
    }
    plan.storages.push_back(storage);
  }
  return plan;
}

void SparseSlab::carry_out(Plan& plan) {
  // Before the pieces exist, so that a failure leaves pages for the next ones.
  if (!plan.pages.empty()) {
    const std::shared_ptr<const Fd> fd = files_.borrow(header_.id);
    std::ranges::sort(plan.pages);
    for (std::size_t begin = 0, end = 1; begin < plan.pages.size(); begin = end++) {
      while (end < plan.pages.size() && plan.pages[end] == plan.pages[end - 1] + 1) ++end;
      allocate_pages(fd->get(), plan.pages[begin] * page_bytes(), (end - begin) * page_bytes());
      for (std::size_t i = begin; i < end; ++i) resident_[plan.pages[i]] = 1;
    }
    resident_bytes_ = allocated_bytes(fd->get());
    carved_since_trim_ += plan.pages.size() * page_bytes();
  }
  for (const Storage& storage : plan.storages) {
    next_.advance(storage.byte_size);
    add_piece(storage);
    loose_.set(storage.lock_index);
  }
}

void SparseSlab::add_piece(const Storage& storage) {
  pieces_.emplace_hint(pieces_.end(), storage.lock_index,
                       Piece{static_cast<std::uint32_t>(storage.byte_offset),
                             static_cast<std::uint32_t>(storage.byte_size)});
  for_pages(storage, [&](std::uint64_t page) { ++users_[page]; });
  piece_bytes_ += round_up(storage.byte_size, kStorageAlignment);
}

// An unknown one is in no count.
void SparseSlab::remove_piece(std::uint32_t index) {
  const auto node = pieces_.extract(index);
  if (!node) return;
  const Piece& piece = node.mapped();
  for_pages({index, piece.offset, piece.bytes}, [&](std::uint64_t page) { --users_[page]; });
  piece_bytes_ -= round_up(piece.bytes, kStorageAlignment);
}

std::optional<std::uint64_t> SparseSlab::cost_of(std::uint64_t bytes) const {
  const Plan one = plan({&bytes, 1}, kMaxBytes);
  if (one.storages.empty()) return std::nullopt;
  return one.pages.size() * page_bytes();
}

Storage SparseSlab::carve(std::uint64_t bytes) {
  Plan one = plan({&bytes, 1}, kMaxBytes);
  carry_out(one);
  return one.storages.at(0);
}

std::vector<Storage> SparseSlab::carve_extras(std::span<const std::uint64_t> sizes,
                                              std::uint64_t most_bytes) {
  Plan extras = plan(sizes, most_bytes);
  carry_out(extras);
  const Clock::time_point until = Clock::now() + kExtraTime;
  for (const Storage& storage : extras.storages) {
    extra_.set(storage.lock_index);
    find(storage.lock_index)->awaited_until = until;
  }
  return std::move(extras.storages);
}

void SparseSlab::give_up_extras() {
  for_each_bit(extra_ & loose_, [&](std::uint32_t index) { find(index)->awaited_until = {}; });
  extra_.reset();
}

void SparseSlab::reallocate() {
  const Fd fd = files_.open_existing(header_.id);
  for (const auto& [index, piece] : pieces_) {
    allocate_pages(fd.get(), cell_offset(index), 1);
    if (piece.bytes != 0) allocate_pages(fd.get(), header_.data_offset + piece.offset, piece.bytes);
  }
  resident_bytes_ = allocated_bytes(fd.get());
}

bool SparseSlab::wants_trim() const noexcept { return carved_since_trim_ >= kTrimEveryBytes; }

bool SparseSlab::has(std::uint32_t index) const {
  return index < shm::kSparseLocks &&
         (pieces_.contains(index) || (unknown_[index] && !freed_[index]));
}

SparseSlab::Piece* SparseSlab::find(std::uint32_t index) {
  const auto found = pieces_.find(index);
  return found != pieces_.end() ? &found->second : nullptr;
}

SparseSlab::Piece* SparseSlab::learn(const Storage& storage) {
  const std::uint32_t index = storage.lock_index;
  if (has(index) && unknown_[index] && storage.byte_offset <= header_.data_bytes &&
      storage.byte_size <= header_.data_bytes - storage.byte_offset) {
    unknown_.reset(index);
    add_piece(storage);
  }
  Piece* const piece = find(index);
  // An extra may be a little larger than the tensor that came.
  const bool is_inside =
      piece != nullptr && piece->offset == storage.byte_offset && piece->bytes >= storage.byte_size;
  return is_inside ? piece : nullptr;
}

void SparseSlab::expose(std::uint32_t index) {
  if (exposed_[index]) return;
  write_marks(files_.open_existing(header_.id).get(), offsetof(shm::HoldMarks, exposed),
              Bits(exposed_).set(index));
  exposed_.set(index);
}

void SparseSlab::trim(bool is_leased_whole) {
  carved_since_trim_ = 0;
  if (loose_.none()) return;
  try {
    const Fd fd = files_.open_existing(header_.id);
    // A piece that is taken after this first look has its bit by then.
    const SlabHolds holds = read_holds(fd.get(), header_);
    const Bits taken = bits_from(holds.marks.taken);
    stranded_ = loose_ & ~holds.any & ~awaited(holds);
    stranded_ &= ~with_lost_names(fd.get(), stranded_ & unknown_ & taken & ~freed_);
    if (stranded_.none() && unfreeable_bytes_ == 0) return;
    if (!is_leased_whole && !holds.is_held_whole) {
      const Bits freed = mark_freed(fd.get(), stranded_ & ~exposed_);
      stranded_ &= exposed_;
      loose_ &= ~freed;
      unknown_ &= ~freed;
      for_each_bit(freed, [&](std::uint32_t index) { remove_piece(index); });
    }
    punch(fd.get());
  } catch (const Error&) {  // It is damaged, or we lack a descriptor. Keeping everything is safe.
  }
}

bool SparseSlab::try_close() {
  try {
    const Fd fd = files_.open_existing(header_.id);
    const SlabHolds holds = read_holds(fd.get(), header_);
    return !holds.is_held_whole && (loose_ & (holds.any | awaited(holds))).none() &&
           mark_freed(fd.get(), loose_) == loose_;
  } catch (const Error&) {  // As in trim().
    return false;
  }
}

void SparseSlab::purge() {
  const Fd fd = files_.open_existing(header_.id);
  if (mark_freed(fd.get(), loose_ & ~read_holds(fd.get(), header_).any).all() && exposed_.none())
    empty_slab(fd.get(), header_);
  // Or a client could put its next tensor where it holds one now, in a store that is gone.
  if (!is_for_names_) write_marks(fd.get(), offsetof(shm::HoldMarks, freed), Bits().set());
}

// The loose pieces whose client is still expected.
Bits SparseSlab::awaited(const SlabHolds& holds) const {
  Bits awaited = loose_ & ~unknown_ & ~bits_from(holds.marks.taken);
  const Clock::time_point now = Clock::now();
  for_each_bit(Bits(awaited), [&](std::uint32_t index) {
    awaited[index] = pieces_.at(index).awaited_until > now;
  });
  return awaited;
}

// A piece that no name has and none has left may be in a record that the catalog has lost.
Bits SparseSlab::with_lost_names(int fd, Bits candidates) const {
  if (!is_for_names_ || candidates.none()) return {};
  for (std::uint32_t index = 0; index < shm::kSparseLocks; ++index) {
    if (!candidates[index]) continue;
    std::uint32_t retired = 0;
    read_at(fd, writable_bytes_of(retired), cell_offset(index) + offsetof(shm::LockCell, retired));
    candidates[index] = retired == 0;
  }
  return candidates;
}

// Returns those of them that nobody has come for meanwhile.
Bits SparseSlab::mark_freed(int fd, Bits unwanted) {
  if (unwanted.none()) return unwanted;
  write_marks(fd, offsetof(shm::HoldMarks, freed), freed_ | unwanted);
  crash_point("pieces are marked");
  const SlabHolds holds = read_holds(fd, header_);
  const Bits freed = holds.is_held_whole ? Bits() : unwanted & ~holds.any;
  freed_ |= freed;
  if (freed != unwanted) write_marks(fd, offsetof(shm::HoldMarks, freed), freed_);
  return freed;
}

// Removes the pages that no piece is on, and counts what is stranded on the others.
void SparseSlab::punch(int fd) {
  if (unknown_.any()) return;
  const std::uint64_t page = page_bytes();
  unfreeable_bytes_ = 0;
  for_each_bit(stranded_, [&](std::uint32_t index) {
    unfreeable_bytes_ += round_up(pieces_.at(index).bytes, kStorageAlignment);
  });
  const std::uint64_t wanted_bytes = piece_bytes_ - unfreeable_bytes_;
  for (std::uint64_t end = 0; end < users_.size(); ++end) {
    const std::uint64_t begin = end;
    bool has_memory = false;
    for (; end < users_.size() && users_[end] == 0; ++end) has_memory |= resident_[end] != 0;
    if (!has_memory) continue;
    punch_pages(fd, begin * page, (end - begin) * page);
    std::fill_n(&resident_[begin], end - begin, 0);
  }
  resident_bytes_ = allocated_bytes(fd);

  const auto data = resident_.begin() + static_cast<std::ptrdiff_t>(header_.data_offset / page);
  std::uint64_t data_bytes = std::count(data, resident_.end(), 1) * page;
  for (const std::uint64_t next : {next_.tiny, next_.other}) {  // Not handed out yet.
    if (next % page != 0 && data[static_cast<std::ptrdiff_t>(next / page)] != 0)
      data_bytes -= page - next % page;
  }
  stranded_bytes_ = data_bytes - std::min(data_bytes, wanted_bytes);
}

void SparseSlab::write_marks(int fd, std::size_t offset, const Bits& bits) const {
  write_at(fd, bytes_of(std::bit_cast<shm::HoldBits>(bits)), shm::file_bytes(header_) + offset);
}

}  // namespace tensord::server
