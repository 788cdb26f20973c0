#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "core/fail.h"
#include "formats/hdf5/attributes.h"
#include "formats/hdf5/notes.h"

namespace tensord::formats::hdf5 {
namespace {

// Whether HDF5 reads it as it is written, and we would load it.
bool is_path(const std::string& key) {
  const std::string enclosed = "/" + key + "/";
  return enclosed.find("//") == std::string::npos && enclosed.find("/./") == std::string::npos &&
         key.find('\0') == std::string::npos && std::ranges::count(key, '/') <= kMaxGroupDepth;
}

// The paths of the groups that it is in, from the outermost on.
std::vector<std::string_view> groups_around(std::string_view path) {
  std::vector<std::string_view> groups;
  for (std::size_t slash = 0; (slash = path.find('/', slash + 1)) != std::string_view::npos;)
    groups.push_back(path.substr(0, slash));
  return groups;
}

// One of a view's strings, without its padding. The view is of bytes, and row-major in host memory.
std::string_view string_at(const ops::View& view, std::int64_t index) {
  const auto width = static_cast<std::size_t>(view.shape.back());
  const std::string_view padded(reinterpret_cast<const char*>(view.data) + index * width, width);
  return padded.substr(0, padded.find_last_not_of('\0') + 1);
}

// Whether they would be loaded as the same bytes, if each had a length of its own.
bool can_vary_in_length(const ops::View& strings) {
  std::size_t longest = 1;
  for (std::int64_t i = numel(strings.shape.first(strings.shape.size() - 1)); i-- > 0;) {
    const std::string_view text = string_at(strings, i);
    if (text.find('\0') != std::string_view::npos) return false;
    longest = std::max(longest, text.size());
  }
  return std::cmp_equal(longest, strings.shape.back());
}

void write_strings(hid_t dataset, hid_t type, const ops::View& strings) {
  std::int64_t next = 0;
  for_each_batch(strings.shape.first(strings.shape.size() - 1), [&](Dims start, Dims shape) {
    std::vector<std::string> texts(static_cast<std::size_t>(numel(shape)));
    std::vector<const char*> pointers;
    pointers.reserve(texts.size());
    for (std::string& text : texts) pointers.push_back((text = string_at(strings, next++)).c_str());
    checked(H5Dwrite(dataset, type, space_of(shape), part_of(dataset, start, shape), H5P_DEFAULT,
                     static_cast<const void*>(pointers.data())));
  });
}

// A bundle's kFileNote, whose types and forms are still to be checked.
struct FileNote {
  using ByKey = std::unordered_map<std::string, const Json*>;

  // Throws Json::exception if it is malformed.
  explicit FileNote(const std::string& text) : whole(Json::parse(text)) {
    const auto take = [&]<typename T>(const char* name, T& into) {
      if (whole.contains(name)) whole[name].get_to(into);
    };
    const auto index = [&](const char* name, ByKey& into) {
      for (const Json& entry : whole[name]) {
        for (const Json& key : entry.at(1)) into[key.get<std::string>()] = &entry.at(0);
      }
    };
    index("attributes", attributes);
    index("datasets", datasets);
    take("names", names);
    take("aliases", aliases);
    take("links", links);
    take("groups", groups);
    for (const auto& [path, type] : whole["types"].items()) types[path] = &type;
  }

  static const Json* find(const ByKey& map, const std::string& key) {
    const auto found = map.find(key);
    return found != map.end() ? found->second : nullptr;
  }

  Json whole;
  ByKey attributes;
  ByKey datasets;
  std::map<std::string, const Json*> types;
  std::map<std::string, std::size_t> names;
  Metadata aliases;
  std::map<std::string, std::pair<std::string, bool>> links;
  std::vector<std::string> groups;
};

// Takes it out of the metadata, unless it is malformed and so just somebody's text.
std::unique_ptr<FileNote> take_file_note(Metadata& metadata) {
  try {
    if (metadata.contains(kFileNote)) {
      auto note = std::make_unique<FileNote>(metadata[kFileNote]);
      metadata.erase(kFileNote);
      return note;
    }
  } catch (const Json::exception&) {  // It stays.
  }
  return std::make_unique<FileNote>("{}");
}

// Returns check(the type in a note), or nothing if that describes no type.
template <typename Check>
std::optional<Json> checked_type(const Json* noted, const Check& check) {
  try {
    if (noted == nullptr) return std::nullopt;
    const Id type = make_type(*noted, Padding::kNoSpaces);
    check_storable(type);
    return check(type);
  } catch (const Error&) {            // libhdf5 has refused it,
  } catch (const Json::exception&) {  // or it is malformed.
  }
  return std::nullopt;
}

// First settles what each path is to be, and then creates the objects.
class FileWriter {
 public:
  FileWriter(const std::string& path, FileContents contents)
      : contents_(std::move(contents)),
        note_(take_file_note(contents_.metadata)),
        file_(path, File::Mode::kCreate, contents_.user_block_bytes) {
    checked(H5Pset_char_encoding(link_creation_, H5T_CSET_UTF8));
    checked(H5Pset_alloc_time(dataset_creation_, H5D_ALLOC_TIME_EARLY));
  }

  Offsets write() {
    choose_types();
    choose_paths();
    place_attributes(contents_.metadata);
    choose_links();
    if (needs_spare_notes_) place_attributes(contents_.spare_notes);

    Offsets offsets = create_members();
    for (const std::string& path : other_paths_) create_other(path);
    for (const auto& [path, object] : objects_) write_attributes(path, object);
    if (!bundle_note_.is_null()) write_attribute(file_, kBundleNote, bundle_note_.dump(), nullptr);
    checked(H5Fflush(file_, H5F_SCOPE_GLOBAL));  // Closing could not report a full disk.
    return offsets;
  }

 private:
  struct Member {
    std::string key;  // Without "#bytes" if it is written as an array.
    Json type;
    bool is_array = false;
    std::string path{};
    std::optional<std::size_t> same_as{};  // A member that it is a link to.
    bool is_soft_link = false;
  };

  struct PlacedAttribute {
    const Metadata::value_type* entry;
    const Json* form;
  };

  struct Object {
    std::optional<std::size_t> member{};
    std::map<std::string, PlacedAttribute> attributes{};  // By name.
  };

  std::optional<Json> type_of_array(const Array& array, const ops::View& view) const {
    const auto fitting = [&](hid_t noted) -> std::optional<Json> {
      Json type = describe(noted);
      const bool fits =
          is_variable_string(type)
              ? array.descr == str_cat("'|S", array.type.size, "'") && can_vary_in_length(view)
              : !dtype_of(type) && descr_for(type) == array.descr;
      return fits ? std::optional(std::move(type)) : std::nullopt;
    };
    std::optional<Json> type = checked_type(FileNote::find(note_->datasets, array.key), fitting);
    return type ? type : type_for(array.descr);
  }

  Json type_of_tensor(const NamedView& tensor) const {
    const auto fitting = [&](hid_t noted) -> std::optional<Json> {
      Json type = describe(noted, ByteOrder::kLittle);
      return dtype_of(type) == tensor.view.dtype ? std::optional(std::move(type)) : std::nullopt;
    };
    if (auto type = checked_type(FileNote::find(note_->datasets, tensor.key), fitting))
      return *type;
    return with_context([&] { return quote(tensor.key); },
                        [&] { return type_for(tensor.view.dtype); });
  }

  void choose_types() {
    for (std::size_t i = 0; i < contents_.tensors.size(); ++i) {
      const NamedView& tensor = contents_.tensors[i];
      if (const auto array = contents_.arrays.find(i); array != contents_.arrays.end()) {
        if (std::optional<Json> type = type_of_array(array->second, tensor.view)) {
          members_.push_back({array->second.key, std::move(*type), true});
          continue;
        }
        needs_spare_notes_ = true;
      }
      members_.push_back({tensor.key, type_of_tensor(tensor)});
    }
  }

  // A key that is no path, or that of a group, gets a name in the root that looks like it.
  void choose_paths() {
    for (const Member& member : members_) {
      if (!is_path(member.key)) continue;
      for (const std::string_view group : groups_around(member.key)) objects_[std::string(group)];
    }
    for (std::size_t i = 0; i < members_.size(); ++i) {
      Member& member = members_[i];
      if (is_path(member.key) && objects_.emplace(member.key, Object{i}).second)
        member.path = member.key;
    }
    for (std::size_t i = 0; i < members_.size(); ++i) {
      Member& member = members_[i];
      if (!member.path.empty()) continue;
      for (const char c : member.key)
        member.path += c == '/' ? "%2F" : c == '%' ? "%25" : std::string(1, c);
      while (!is_path(member.path) || !objects_.emplace(member.path, Object{i}).second)
        member.path += '%';
      bundle_note_["keys"][member.path] = member.key;
    }
    for (const std::string& path : note_->groups) claim(path, true);
    for (const auto& [path, type] : note_->types) {
      if (checked_type(type, [](hid_t noted) { return describe(noted); })) claim(path, false);
    }
    for (const auto& [path, link] : note_->links) claim(path, false);
  }

  bool is_group(std::string_view path) const {
    const auto found = objects_.find(path);
    return found != objects_.end() && !found->second.member && !leaves_.contains(path);
  }

  // Settles a path of the note's, unless a member or an earlier entry is in its way.
  void claim(const std::string& path, bool for_group) {
    if (!is_path(path) || objects_.contains(path)) return;
    for (const std::string_view group : groups_around(path)) {
      if (objects_.contains(group) && !is_group(group)) return;
    }
    for (const std::string_view group : groups_around(path)) objects_[std::string(group)];
    objects_[path];
    if (!for_group) leaves_.insert(path);
    other_paths_.push_back(path);
  }

  void place_attributes(const Metadata& metadata) {
    for (const Metadata::value_type& entry : metadata) {
      const std::string& key = entry.first;
      std::size_t start = name_start(key, objects_);
      if (const auto noted = note_->names.find(key); noted != note_->names.end()) {
        const std::size_t at = noted->second - 1;
        if (noted->second == 0 ||
            (at > 0 && at < key.size() && key[at] == '@' && objects_.contains(key.substr(0, at))))
          start = noted->second;
      }
      const std::string path = key.substr(0, start == 0 ? 0 : start - 1);
      if (key == kBundleNote || is_bare_link(path)) {
        bundle_note_["metadata"][key] = entry.second;
      } else {
        objects_[path].attributes[key.substr(start)] = {&entry,
                                                        FileNote::find(note_->attributes, key)};
      }
    }
  }

  bool is_bare_link(const std::string& path) const {
    return leaves_.contains(path) && note_->links.contains(path);
  }

  // Links share their type and their attributes too.
  bool can_link(std::size_t a, std::size_t b) const {
    const auto same = [](const auto& x, const auto& y) {
      return x.first == y.first && x.second.entry->second == y.second.entry->second &&
             x.second.form == y.second.form;
    };
    return contents_.tensors[a].tied_to.value_or(a) == contents_.tensors[b].tied_to.value_or(b) &&
           members_[a].type == members_[b].type &&
           std::ranges::equal(objects_.at(members_[a].path).attributes,
                              objects_.at(members_[b].path).attributes, same);
  }

  // The member that a soft link of the note's leads to, if that is not such a link itself.
  std::optional<std::size_t> target_of(const std::string& path) const {
    const auto alias = note_->aliases.find(path);
    if (alias == note_->aliases.end()) return std::nullopt;
    const std::string& target = alias->second;
    const auto found = objects_.find(
        target.starts_with('/') ? target.substr(1) : path.substr(0, path.rfind('/') + 1) + target);
    if (found == objects_.end() || note_->aliases.contains(found->first)) return std::nullopt;
    return found->second.member;
  }

  void choose_links() {
    std::unordered_map<std::size_t, std::size_t> created;  // By the first tensor that it is.
    for (std::size_t i = 0; i < members_.size(); ++i) {
      Member& member = members_[i];
      if (const auto target = target_of(member.path); target && can_link(i, *target)) {
        member.same_as = target;
        member.is_soft_link = true;
        continue;
      }
      const auto [first, is_new] = created.emplace(contents_.tensors[i].tied_to.value_or(i), i);
      if (!is_new && can_link(i, first->second)) member.same_as = first->second;
      needs_spare_notes_ |= !is_new && !member.same_as;
    }
  }

  // Returns the innermost that was there already.
  std::string_view create_groups_around(std::string_view path) {
    std::string_view existing;
    for (const std::string_view group : groups_around(path)) {
      if (!create_group(std::string(group))) existing = group;
    }
    return existing;
  }

  // False if it is there already.
  bool create_group(const std::string& path) {
    if (!created_groups_.insert(path).second) return false;
    const Id group(H5Gcreate2(file_, path.c_str(), link_creation_, group_creation_, H5P_DEFAULT));
    return true;
  }

  Offsets create_members() {
    Offsets offsets(members_.size());
    bool keeps_order = true;  // A load takes all of a group's members together.
    for (std::size_t i = 0; i < members_.size(); ++i) {
      const Member& member = members_[i];
      with_context([&] { return quote(contents_.tensors[i].key); },
                   [&] {
                     const std::string_view group = create_groups_around(member.path);
                     keeps_order &=
                         group.empty() || members_[i - 1].path.starts_with(str_cat(group, "/"));
                     if (member.same_as) {
                       create_link(member.path,
                                   member.is_soft_link ? note_->aliases[member.path]
                                                       : members_[*member.same_as].path,
                                   member.is_soft_link);
                     } else {
                       offsets[i] = create_dataset(member, contents_.tensors[i].view);
                     }
                   });
    }
    if (!keeps_order) {
      for (const Member& member : members_) bundle_note_["order"].push_back(member.path);
    }
    return offsets;
  }

  // Returns the offset in the file of the room for its elements, if they are still to be written.
  std::optional<std::uint64_t> create_dataset(const Member& member, const ops::View& view) {
    const Id type = make_type(member.type);
    const Id dataset(
        H5Dcreate2(file_, member.path.c_str(), type,
                   space_of(view.shape.first(view.shape.size() - (member.is_array ? 1 : 0))),
                   link_creation_, dataset_creation_, H5P_DEFAULT));
    if (numel(view.shape) == 0) return std::nullopt;
    if (is_variable_string(member.type)) {
      write_strings(dataset, type, view);
      return std::nullopt;
    }
    const haddr_t offset = H5Dget_offset(dataset);
    if (offset == HADDR_UNDEF) fail_library();
    return offset;
  }

  void create_link(const std::string& path, const std::string& target, bool is_soft) {
    checked(is_soft
                ? H5Lcreate_soft(target.c_str(), file_, path.c_str(), link_creation_, H5P_DEFAULT)
                : H5Lcreate_hard(file_, target.c_str(), file_, path.c_str(), link_creation_,
                                 H5P_DEFAULT));
  }

  void create_other(const std::string& path) {
    create_groups_around(path);
    if (is_bare_link(path)) {
      const auto& [target, is_soft] = note_->links[path];
      const bool leads_back = target == "/" || ("/" + path).starts_with(target + "/");
      if (!target.empty() && target[0] != '\0') create_link(path, target, is_soft || !leads_back);
    } else if (leaves_.contains(path)) {
      checked(H5Tcommit2(file_, path.c_str(), make_type(*note_->types[path]), link_creation_,
                         H5P_DEFAULT, H5P_DEFAULT));
    } else {
      create_group(path);
    }
  }

  void write_attributes(const std::string& path, const Object& object) {
    if (object.attributes.empty()) return;
    const Id owner(H5Oopen(file_, ("/" + path).c_str(), H5P_DEFAULT));
    for (const auto& [name, attribute] : object.attributes) {
      const auto& [key, text] = *attribute.entry;
      if (!write_attribute(owner, name, text, attribute.form)) bundle_note_["metadata"][key] = text;
    }
  }

  FileContents contents_;
  std::unique_ptr<FileNote> note_;
  File file_;
  Id link_creation_{H5Pcreate(H5P_LINK_CREATE)};
  Id group_creation_ = ordered(H5P_GROUP_CREATE);
  Id dataset_creation_{H5Pcreate(H5P_DATASET_CREATE)};

  std::vector<Member> members_;                         // One for each tensor.
  std::map<std::string, Object, std::less<>> objects_;  // By path. The root's is empty.
  std::vector<std::string> other_paths_;                // Those that are from the note.
  std::set<std::string, std::less<>> leaves_;           // Those of them that are no groups.
  std::set<std::string> created_groups_;
  bool needs_spare_notes_ = false;
  Json bundle_note_;  // kBundleNote.
};

}  // namespace

Offsets lay_out(const std::string& path, FileContents contents) {
  return FileWriter(path, std::move(contents)).write();
}

}  // namespace tensord::formats::hdf5
