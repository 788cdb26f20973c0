#include "server/memory/table_regions.h"

#include <algorithm>
#include <numeric>

#include "core/fail.h"
#include "os/mapping.h"
#include "server/memory/segment_files.h"

namespace tensord::server {
namespace {

// A region grows by an eighth, but doubles while that leaves at most this much unused in the table.
constexpr std::uint64_t kSmallSlackBytes = 1 << 20;
constexpr std::uint64_t kLongestStepBytes = 64 << 20;  // Appenders wait meanwhile.

}  // namespace

TableRegions::TableRegions(int fd, const shm::Header& header, const shm::TableLayout& layout)
    : fd_(fd), header_(header) {
  for (std::size_t i = 0; i < layout.region_count(); ++i) regions_.push_back({layout.starts[i]});
}

TableRegions::TableRegions(int fd, const shm::Header& header) : fd_(fd), header_(header) {
  shm::TableHead head{};
  read_at(fd, writable_bytes_of(head), header.data_offset);
  regions_.resize(std::min<std::size_t>(head.region_count, 2 * shm::kMaxTableFields));
  read_at(fd, std::as_writable_bytes(std::span(regions_)), header.data_offset + sizeof head);
  std::uint64_t end = shm::table_head_bytes(regions_.size());
  for (const auto& [offset, present] : regions_) {
    const bool is_in_place = offset >= end && offset % page_bytes() == 0 &&
                             offset <= header.data_bytes && present <= header.data_bytes - offset;
    if (!is_in_place) {
      regions_.clear();
      break;
    }
    end = offset + present;
  }
  if (regions_.empty())
    fail(ErrorCode::kUnavailable, "the table is damaged: its list of regions was overwritten");
}

void TableRegions::write(std::span<const std::uint64_t> present) const {
  std::vector<shm::Region> regions = regions_;
  for (std::size_t i = 0; i < regions.size(); ++i) regions[i].present_bytes = present[i];
  write_at(fd_, bytes_of(static_cast<std::uint32_t>(regions.size())),
           header_.data_offset + offsetof(shm::TableHead, region_count));
  write_at(fd_, std::as_bytes(std::span(regions)), header_.data_offset + sizeof(shm::TableHead));
}

TableRegions::Sizes TableRegions::present() const {
  Sizes sizes;
  for (const shm::Region& region : regions_) sizes.push_back(region.present_bytes);
  return sizes;
}

TableRegions::Sizes TableRegions::sizes_for(std::span<const std::uint64_t> needed,
                                            double generosity) const {
  if (needed.size() != regions_.size())
    fail_invalid("the table has ", regions_.size(), " regions, not ", needed.size());
  Sizes sizes;
  for (std::size_t i = 0; i < needed.size(); ++i) {
    if (needed[i] > size_of(i))
      fail_invalid("region ", i, " ends after ", size_of(i), " bytes, before ", needed[i]);
    const std::uint64_t step = std::clamp(
        needed[i] / 8, std::min(needed[i], kSmallSlackBytes / needed.size()), kLongestStepBytes);
    const auto ahead = static_cast<std::uint64_t>(generosity * static_cast<double>(step));
    std::uint64_t end = round_up(start_of(i) + needed[i] + ahead, page_bytes());
    // Part of a huge page would be small pages at first, which are then copied.
    if (ahead >= kHugePageBytes) end -= end % kHugePageBytes;
    sizes.push_back(std::clamp(end - start_of(i), regions_[i].present_bytes, size_of(i)));
  }
  return sizes;
}

// Not by what is present: the file also has what was added for an appender that then died.
std::uint64_t TableRegions::cost_of(const Sizes& sizes) const {
  const std::uint64_t head = round_up(shm::table_head_bytes(sizes.size()), page_bytes());
  const std::uint64_t all = std::reduce(sizes.begin(), sizes.end(), header_.data_offset + head);
  return all - std::min(all, allocated_bytes(fd_));
}

void TableRegions::allocate(const Sizes& sizes, bool from_starts) const {
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const std::uint64_t begin = start_of(i) + (from_starts ? 0 : regions_[i].present_bytes);
    const std::uint64_t end = start_of(i) + sizes[i];
    if (begin >= end) continue;
    try_huge_pages(fd_, std::max(begin, round_up(start_of(i), kHugePageBytes)), end);
    allocate_pages(fd_, begin, end - begin);
  }
}

std::uint64_t TableRegions::start_of(std::size_t region) const noexcept {
  return header_.data_offset +
         (region < regions_.size() ? regions_[region].byte_offset : header_.data_bytes);
}

std::uint64_t TableRegions::size_of(std::size_t region) const noexcept {
  return start_of(region + 1) - start_of(region);
}

std::uint64_t count_rows(int fd, const shm::Header& header, const TableSpec& spec) {
  shm::TableHead head{};
  read_at(fd, writable_bytes_of(head), header.data_offset);
  const std::uint64_t rows = head.appended - std::min(head.floor.load(), head.appended.load());
  return spec.capacity != 0 ? std::min(rows, spec.capacity) : rows;
}

}  // namespace tensord::server
