// What commands print. Each makes one JSON value, which --json prints as it is, and which is
// otherwise laid out for people.
#pragma once

#include <tensord/tensord.h>

#include <nlohmann/json.hpp>
#include <ostream>

namespace tensord::cli {

using Json = nlohmann::ordered_json;

Json describe(const Tensor& tensor);
// `entry` is its name's, and `versions` are those that are kept.
Json describe(const Bundle& bundle, const Entry& entry, const std::vector<std::uint64_t>& versions);
Json describe(const Channel& channel);
Json describe(const Table& table, const Entry& entry);
Json describe(const Entry& entry);
Json describe(const Status& status);
Json describe(const std::vector<HeldLock>& locks);
Json describe(const std::vector<Holder>& holders);

// Takes a column out of a list of objects, if it is `usual` or null in all of them.
void drop_column_if_usual(Json& table, const char* key, const Json& usual);

void print_json(std::ostream& out, const Json& report);

// An object as "key  value" lines, and a list of objects as a table.
void print_text(std::ostream& out, const Json& report);

}  // namespace tensord::cli
