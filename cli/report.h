// What commands print. Each makes one JSON value, which --json prints as it is, and which is
// otherwise laid out for people.
#pragma once

#include <tensord/tensord.h>

#include <nlohmann/json.hpp>
#include <ostream>

namespace tensord::cli {

using Json = nlohmann::ordered_json;

Json describe(const Tensor& tensor);
Json describe(const Bundle& bundle);
Json describe(const Channel& channel);
Json describe(const Entry& entry);
Json describe(const Status& status);
Json describe(const std::vector<HeldLock>& locks);
Json describe(const std::vector<Holder>& holders);

void print_json(std::ostream& out, const Json& report);

// An object as "key  value" lines, and a list of objects as a table.
void print_text(std::ostream& out, const Json& report);

}  // namespace tensord::cli
