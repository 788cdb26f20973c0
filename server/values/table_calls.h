// What the calls on a table's rows do.
#pragma once

#include "server/values/fields.h"
#include "server/values/value_calls.h"

namespace tensord::server {

// Null unless NAME or NAME:KEY is of a table.
BindingPtr find_table(const CallContext& call, const std::string& address);

// Calls `describe` with the number of rows that have been appended, and then sends the fields.
void read_rows(const CallContext& call, BindingPtr table, const Selection& selection,
               const std::function<void(std::uint64_t)>& describe, FieldStream::Send send);

// Returns how many rows had been appended before.
std::uint64_t append_rows(const CallContext& call, const std::string& name,
                          std::span<const FieldValues> fields,
                          std::optional<std::uint64_t> if_appended);

// Waits until more rows than that have been appended, if it is given, and returns how many have.
std::uint64_t await_rows(const CallContext& call, BindingPtr table, const std::string& address,
                         std::optional<std::uint64_t> more_than);

}  // namespace tensord::server
