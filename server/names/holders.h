// Who maps or pins what, for people.
#pragma once

#include "server/names/pins.h"

namespace tensord::server {

// The `most` largest, largest first. Unless it is `with_named`, only of what has no name.
// `being_written` is the name, if any, of which the disk's writer keeps a version.
std::vector<Holder> survey_holders(SegmentTable& table, Pins& pins, std::string_view being_written,
                                   bool with_named, std::size_t most);

}  // namespace tensord::server
