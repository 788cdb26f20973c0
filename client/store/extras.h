// Small storages that the daemon has carved ahead, so that most small tensors need no Allocate.
//
// A store that makes tensors of about one size in quick succession asks for more and more extras
// with each Allocate. It does not hold them, so they cost nothing if it stops: the daemon frees
// them soon, or at once if it wants the room, and hold() then refuses them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/contents.h"
#include "os/deadline.h"
#include "shm/segment.h"

namespace tensord::client {

// Thread-safe. A forked child has none of its parent's.
class Extras {
 public:
  static constexpr std::uint64_t kLargestBytes = 256 << 10;

  // The tensors that can have the same extras, which are as large as the largest of late, and so
  // at most an eighth too large.
  struct Class {
    Class(bool for_a_name, std::uint64_t tensor_bytes);

    bool is_named;
    std::uint64_t most_bytes;

    friend auto operator<=>(const Class&, const Class&) = default;
  };

  struct Extra {
    std::shared_ptr<const shm::Segment> slab;
    Storage storage;
  };

  // Each is handed out once.
  std::optional<Extra> take(const Class& size_class, std::uint64_t bytes);

  // When take() has had none.
  std::vector<std::uint64_t> sizes_to_ask_for(const Class& size_class, std::uint64_t bytes);

  // After every Allocate of the class, even one that has brought none.
  void replace(const Class& size_class, const std::shared_ptr<const shm::Segment>& slab,
               std::vector<Storage> storages);

  void forget(const Class& size_class);
  void clear();

 private:
  struct Batch {
    std::weak_ptr<const shm::Segment> slab;
    std::vector<Storage> storages;
    std::size_t taken = 0;
    std::size_t count = 0;    // That were asked for,
    std::uint64_t bytes = 0;  // and the size of each.
    Clock::time_point expiry{};
    std::uint32_t generation = 0;

    bool is_fresh() const { return generation == fork_generation() && Clock::now() < expiry; }
  };

  std::map<Class, Batch> batches_;  // Under fork_mutex().
};

}  // namespace tensord::client
