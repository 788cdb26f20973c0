// What a starting daemon takes over from the last one.
//
// A catalog that is damaged or too new is never changed or removed. What can be read of it goes
// into another one beside it, and the segments that this leaves without a name are left alone too.
#pragma once

#include "server/catalog/records.h"
#include "server/host/instance.h"

namespace tensord::server {

struct Recovery {
  std::string catalog_path;  // If it is blank or missing, Catalog writes the snapshot there.
  Snapshot snapshot;
};

// Logs, by name, all that it cannot serve.
Recovery recover(const Instance& instance);

}  // namespace tensord::server
