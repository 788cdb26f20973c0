// Ties, for formats that have none or only those of identical views.
//
// Every member is written in full, for other readers. A note in the metadata says where those that
// share a storage lay in it, and a load lays them out so again. Another tool may have changed a
// tensor and kept the note, so the values have the last word: if they disagree where members
// overlap, the members of that storage are loaded apart.
#pragma once

#include <tensord/options.h>

#include <span>
#include <string_view>

#include "formats/source.h"

namespace tensord::formats {

// The note is a JSON object from a member's key to a text of numbers with a space after each: that
// of its storage, its offset, its shape and its strides. A bundle never has it.
inline constexpr const char* kViewsKey = "tensord.views";

struct SavedMember {
  std::string_view key;
  ops::View view;
  std::uint32_t storage = 0;  // Any number that only the members of its storage have.
  std::int64_t offset = 0;    // As in Layout.
};

struct NotedTies {
  std::vector<NamedView> tensors;
  bool has_partial_ties = false;  // Whether the note says more than `tied_to` does.
};

// Adds the note to the metadata, if any members are tied.
NotedTies note_ties(std::span<const SavedMember> members, Metadata& metadata);

// Places a source's tensors in storages, and reads them there.
class Loader {
 public:
  struct Arrangement {
    std::vector<std::uint64_t> sizes;   // Of the storages, in bytes.
    std::vector<PlacedMember> members;  // One for each of the source's tensors.
    bool has_gaps = false;              // Whether fill() may leave some bytes as they are.
  };

  // Takes the note out of the source's metadata. `dtypes` has what each tensor is to become, and
  // members stay tied only to those that are converted alike.
  Loader(Source& source, std::vector<DType> dtypes);

  Arrangement arrange() const;

  // Fills memory that is arranged so. False if it has found ties that no longer hold: then arrange
  // and fill again, without them.
  bool fill(const std::function<ops::View(std::size_t)>& member_view,
            const std::function<void(std::uint64_t bytes_read, std::uint64_t in_all)>& on_progress);

 private:
  // Two or more tensors that the note puts in one storage.
  struct Group {
    std::map<std::size_t, Layout> layouts;  // By the tensor's index.
    std::uint64_t bytes = 0;
  };

  void read_note(std::string_view note);

  // Whether the format itself makes it an earlier tensor, so that it need not be read.
  bool is_alias(std::size_t index) const;

  Source& source_;
  std::vector<DType> dtypes_;
  std::vector<Group> groups_;
};

}  // namespace tensord::formats
