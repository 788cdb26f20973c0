#include "tests/chaos/appender.h"

#include <algorithm>

#include "tests/support/process.h"

namespace tensord::chaos {
namespace {

using test::require;
using Numbers = std::vector<std::int64_t>;

constexpr std::int64_t kLogRows = 5000;  // Then it is deleted, so that another can grow.
constexpr std::int64_t kRingRows = 100;
constexpr std::int64_t kRingWidth = 1024;  // So the ring has only 31 spare positions.

struct Stamp {
  std::int64_t value() const { return append * 1000 + index; }
  Numbers values() const { return Numbers(value() % 37 * 8, value()); }

  std::int64_t append;
  std::int64_t index;
  std::int64_t count;
};

Stamp stamp_of(const Rows& rows, std::int64_t row) {
  const std::span numbers = rows.span<std::int64_t>("stamp", row);
  return {numbers[0], numbers[1], numbers[2]};
}

// For the last rows of a table.
void check_appends_are_whole(const Rows& rows) {
  for (std::int64_t row = 0; row < rows.size(); ++row) {
    const Stamp stamp = stamp_of(rows, row);
    const bool goes_on =
        row + 1 < rows.size() && stamp_of(rows, row + 1).value() == stamp.value() + 1;
    require(goes_on || stamp.index + 1 == stamp.count, "only some rows of an append are there");
  }
}

template <typename Action>
void unless_deleted(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
  }
}

}  // namespace

void Appender::append(bool goes_row_by_row) {
  const bool is_ring = pick(2) == 0;
  const std::int64_t number = ++model_.appends;
  const std::int64_t count = 1 + pick(pick(4) == 0 ? 3 * kRingRows / 2 : 4);
  const std::int64_t at_once = goes_row_by_row ? 1 : count;
  const Table& table = is_ring ? ring() : log();
  for (std::int64_t index = 0; index < count;) {
    std::vector<Numbers> stamps;
    std::vector<Numbers> values;
    std::vector<std::string> texts;
    for (; std::ssize(stamps) < at_once; ++index) {
      const Stamp stamp{number, index, count};
      stamps.push_back({number, index, count});
      values.push_back(is_ring ? Numbers(kRingWidth, stamp.value()) : stamp.values());
      texts.push_back(std::to_string(stamp.value()));
    }
    std::vector<std::pair<std::string, Column>> columns = {{"stamp", stamps}, {"values", values}};
    if (!is_ring) columns.emplace_back("text", texts);
    const std::int64_t end = table.append(columns) + at_once;
    if (is_ring) {
      raise_to(model_.ring_rows, end);
    } else {
      const Rows first = table.rows(0, 1);
      raise_to(model_.log_rows.at(stamp_of(first, 0).append), end);
    }
  }
  if (!is_ring && table.size() > kLogRows && !table.stale())
    unless_deleted([&] { store_.remove("log"); });
}

void Appender::check_log() {
  const Table& table = log();
  const Rows first = table.rows(0, 1);
  if (first.size() == 0) return;
  const std::int64_t acknowledged = model_.log_rows.at(stamp_of(first, 0).append);
  require(table.size() >= acknowledged, "an acknowledged append was lost");
  const Rows last = table.rows(-200);
  check_appends_are_whole(last);
  for (const Rows& rows : {last, table.gather(std::vector{pick(table.size())})}) {
    for (std::int64_t row = 0; row < rows.size(); ++row) {
      const Stamp stamp = stamp_of(rows, row);
      require(std::ranges::equal(rows.span<std::int64_t>("values", row), stamp.values()) &&
                  rows.text("text", row) == std::to_string(stamp.value()),
              "a table's row is torn");
    }
  }
}

void Appender::check_ring() {
  const std::int64_t acknowledged = model_.ring_rows;
  require(ring().appended() >= acknowledged, "an acknowledged append was lost");
  const Rows rows = ring().rows();
  check_appends_are_whole(rows);
  for (std::int64_t row = 0; row < rows.size(); ++row) {
    require(std::ranges::count(rows.span<std::int64_t>("values", row),
                               stamp_of(rows, row).value()) == kRingWidth,
            "a ring's row is torn");
  }
}

const Table& Appender::log() {
  while (!log_ || log_->stale()) {
    unless_deleted([&] {
      log_ = store_.table("log", {Field::fixed("stamp", {3}, DType::kInt64),
                                  Field::variable("values", DType::kInt64), Field::text("text")});
    });
  }
  return *log_;
}

const Table& Appender::ring() {
  if (!ring_) {
    ring_ = store_.table("ring",
                         {Field::fixed("stamp", {3}, DType::kInt64),
                          Field::fixed("values", {kRingWidth}, DType::kInt64)},
                         {.capacity = kRingRows});
  }
  return *ring_;
}

}  // namespace tensord::chaos
