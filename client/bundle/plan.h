// Laying out copies of several tensors, for a bundle or a free-form message.
#pragma once

#include <deque>
#include <functional>

#include "client/bundle/ties.h"
#include "client/tensor/operands.h"
#include "ops/transfer.h"

namespace tensord::internal {

// What is to be copied, and the locks that reading it needs. The operands must outlive it.
class Sources {
 public:
  explicit Sources(const std::vector<std::pair<std::string, Operand>>& tensors);

  std::vector<ops::View> views;
  std::vector<shm::LockRequest> requests;

 private:
  std::deque<Operands> operands_;
};

// The storages that the copies need, and what fills each. Sources that overlap share one.
class Plan {
 public:
  // Some elements of the storage with that index, wherever the caller has put it.
  using ViewIn = std::function<ops::View(std::size_t storage, const Layout& layout)>;

  // `dtypes` are what the sources are stored as.
  Plan(std::vector<ops::View> sources, std::vector<DType> dtypes);

  void fill(const ViewIn& view_in) const;

  std::vector<std::uint64_t> sizes;
  std::vector<PlacedMember> members;  // Without their keys.

 private:
  // A storage that is `count` elements from `start` on, after `lead` of padding.
  struct Range {
    Tie tie;
    std::byte* start;
    DType unit;
    DType stored_unit;
    std::int64_t lead;
    std::int64_t count;
  };

  void fill(const ViewIn& view_in, const Range& range, ops::CopyBatch& batch) const;
  bool converts(std::size_t i) const;
  bool is_same(std::size_t i, std::size_t first) const;
  bool can_place(std::size_t i, std::size_t first) const;
  void add_compact(const std::vector<std::size_t>& indices);
  void add_range(const Tie& tie);

  std::vector<ops::View> sources_;
  std::vector<DType> dtypes_;
  std::vector<std::size_t> compact_;
  std::vector<Range> ranges_;
};

}  // namespace tensord::internal
