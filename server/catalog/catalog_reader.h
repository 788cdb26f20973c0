// Reading a catalog that may be damaged, without changing it.
#pragma once

#include <string>
#include <vector>

#include "server/catalog/records.h"

namespace tensord::server {

struct Reading {
  bool is_blank = false;  // It was never finished.
  // All that could be read, and that makes sense. Its store_id is 0 if that is nothing.
  Snapshot snapshot;
  std::vector<std::string> problems;  // None if the catalog can be used as it is.
};

// Throws only for a failure that says nothing about the file, such as a lack of descriptors.
Reading read_catalog(const std::string& path);

}  // namespace tensord::server
