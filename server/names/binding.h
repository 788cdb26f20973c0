// What a name stands for, and how one comes to be: a blueprint is staged, which allocates and fills
// its memory, and the registry then commits it under a name.
#pragma once

#include <memory>

#include "server/memory/allocator.h"

namespace tensord::server {

// Immutable once it has a name. Whoever holds one keeps its segment alive.
struct Binding {
  EntryRecord record;
  std::uint64_t bytes;
  SegmentTable::Lease lease;
  DescriptionCharge charge{};
};

using BindingPtr = std::shared_ptr<const Binding>;

// About what the daemon's heap and its catalog take for a name with these contents.
std::uint64_t description_cost(std::string_view name, const Contents& contents);

// The least of that for so many members.
std::uint64_t least_description_cost(std::size_t members);

// Raises the charge to `bytes`, or throws OutOfMemory.
void charge_description(Reclaimer& reclaimer, DescriptionCharge& charge, EntryKind kind,
                        std::uint64_t bytes);

// Those whose versions users see.
Cells cells_of(const Binding& binding);

struct Blueprint {
  EntryKind kind = EntryKind::kTensor;
  Contents contents;  // Only a channel's members have their storages yet.
  MemorySpace space{};
  Filling filling = Filling::zeros();
  // Throws AlreadyExists unless what has the name already will do instead.
  std::function<void(const Binding&)> check_existing{};
  bool tracks_holds = false;  // As for Allocator::allocate().
};

Blueprint tensor_blueprint(const Layout& layout, const Scalar& fill, const MemorySpace& space,
                           bool exist_ok);

// What is left unset is the default for a new channel, and anything for an existing one.
Blueprint channel_blueprint(std::vector<Member> fields, std::optional<std::uint32_t> slots,
                            std::optional<bool> drops_oldest, std::optional<bool> is_broadcast);

// Without a capacity, any existing table's will do.
Blueprint table_blueprint(TableSpec spec);

// Without a name so far.
Binding stage(Allocator& allocator, Blueprint blueprint);

// The same for memory that has been allocated before. Throws as SegmentTable::lease() does.
Binding stage(SegmentTable& table, EntryRecord record, const shm::Ticket* ticket);

// Refuses a retention that this kind of thing, or its memory, cannot have.
void check_retention(const Binding& binding);

[[noreturn]] void fail_not_found();
[[noreturn]] void fail_taken(const Binding& binding, std::string_view difference = {});

}  // namespace tensord::server
