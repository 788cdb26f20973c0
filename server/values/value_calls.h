// What the calls that send or receive values do, whatever their messages look like.
#pragma once

#include "server/values/call.h"

namespace tensord::server {

// A tensor, or part of one.
struct Selection {
  std::string address;
  std::function<Layout(Layout)> slice;
  std::string lock_token;      // If it is empty, the call takes the lock itself.
  std::optional<Dims> rows{};  // For a read: indices in the first dimension of the slice.
};

// Tells one state of a name from every other, on any daemon.
struct Stamp {
  std::uint64_t store_id = 0;
  std::uint64_t revision = 0;
  std::uint64_t version = 0;  // A tensor's, or the sum of a bundle's.
};

struct ReadConditions {
  bool allow_torn = false;
  std::optional<std::uint64_t> bundle_version{};
  std::optional<std::uint64_t>
      kept_version{};  // Of the bundle, to read instead of the present one.
};

// Calls `describe` with the layout, the version and the bundle's version or 0, and then `send` as
// a ValueStream does.
void read_values(const CallContext& call, const Selection& selection,
                 const ReadConditions& conditions,
                 const std::function<void(const Layout&, std::uint64_t, std::uint64_t)>& describe,
                 const std::function<void(std::string)>& send);

// The same for a name's storages, each once and in the order of their locks. With `unless`, it
// waits for the name to exist in another state. `describe` returns how much memory it keeps, which
// the call holds until that is released.
void export_values(const CallContext& call, const std::string& name, std::optional<Stamp> unless,
                   const std::function<std::uint64_t(const EntryRecord&)>& describe,
                   const std::function<void(const Stamp&, std::string)>& send);

// These return the new version. `receive` gives the bytes, in pieces that are cut anywhere.
std::uint64_t write_values(const CallContext& call, const Selection& selection,
                           std::optional<DType> dtype, std::optional<std::uint64_t> if_version,
                           const Receive<std::string>& receive);
std::uint64_t publish_values(const CallContext& call, const std::string& name,
                             const std::function<Contents()>& describe, const MemorySpace& space,
                             const Registry::Conditions& conditions,
                             const Receive<std::string>& receive);

// Names a new tensor with these values, and returns the revision.
std::uint64_t put_values(const CallContext& call, const std::string& name, const Layout& layout,
                         std::span<const std::byte> values, const MemorySpace& space,
                         const Registry::Conditions& conditions);

}  // namespace tensord::server
