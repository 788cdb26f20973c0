#include <cstring>
#include <map>

#include "core/cast.h"
#include "core/contents.h"
#include "core/fail.h"
#include "formats/hdf5/library.h"

namespace tensord::formats::hdf5 {
namespace {

constexpr std::size_t kMaxAttributeBytes = 1 << 20;
constexpr int kMaxDepth = 64;

// The names of a group's links or an object's attributes: in the order of their creation, if the
// file has kept that.
template <typename Info, typename Iterate>
std::vector<std::string> names_in(hid_t object, const Iterate& iterate) {
  std::vector<std::string> names;
  const auto collect = [](hid_t /*object*/, const char* name, const Info* /*info*/,
                          void* list) noexcept -> herr_t {
    auto& all = *static_cast<std::vector<std::string>*>(list);
    all.emplace_back(name);
    return all.size() > kMaxMembers ? 1 : 0;
  };
  if (iterate(object, H5_INDEX_CRT_ORDER, H5_ITER_INC, nullptr, collect, &names) < 0) {
    names.clear();
    checked(iterate(object, H5_INDEX_NAME, H5_ITER_INC, nullptr, collect, &names));
  }
  return names;
}

// One string or number, as text.
std::optional<std::string> text_of(hid_t attribute) {
  const Id type(H5Aget_type(attribute));
  if (H5Sget_simple_extent_npoints(Id(H5Aget_space(attribute))) != 1) return std::nullopt;
  if (const std::optional<DType> dtype = dtype_of_type(type)) {
    Element element;
    checked(H5Aread(attribute, type_of(*dtype), element.bytes.data()));
    return to_string(load_scalar(element.bytes.data(), *dtype));
  }
  if (H5Tget_class(type) != H5T_STRING || H5Tget_size(type) > kMaxAttributeBytes)
    return std::nullopt;
  std::string text(H5Tget_size(type), '\0');
  if (checked(H5Tis_variable_str(type)) > 0) {
    char* allocated = nullptr;
    checked(H5Aread(attribute, type, static_cast<void*>(&allocated)));
    text = allocated != nullptr ? allocated : "";
    H5free_memory(allocated);
  } else {
    checked(H5Aread(attribute, type, text.data()));
    text.resize(std::strlen(text.c_str()));
  }
  return is_utf8(text) ? std::optional(text) : std::nullopt;
}

class FileReader final : public Reader {
 public:
  explicit FileReader(const std::string& path) : file_(path, File::Mode::kRead) {
    visit("", file_, 0);
  }

  const Shape& chunk_shape(std::size_t index) const override { return chunk_shapes_[index]; }

  void read(std::size_t index, Dims start, Dims shape, void* into, bool into_whole) override {
    const Id dataset(H5Dopen2(file_, tensors[index].key.c_str(), H5P_DEFAULT));
    const Id part = part_of(dataset, start, shape);
    checked(H5Dread(dataset, type_of(tensors[index].layout.dtype),
                    into_whole ? hid_t{part} : hid_t{space_of(shape)}, part, H5P_DEFAULT, into));
  }

 private:
  void skip(const std::string& path, const char* why) {
    skipped.push_back(str_cat(quote(path), " ", why));
  }

  void visit(const std::string& path, hid_t group, int depth) {
    if (depth > kMaxDepth) fail_invalid("its groups nest more than ", kMaxDepth, " deep");
    H5O_info_t self;
    checked(H5Oget_info(group, &self));
    if (!seen_.emplace(self.addr, std::nullopt).second)
      return skip(path, "is a second link to a group");
    add_attributes(path, group);
    for (const std::string& name : names_in<H5L_info_t>(group, H5Literate)) {
      if (++entries_ > kMaxMembers) fail_invalid("it has more than ", kMaxMembers, " entries");
      const std::string key = path.empty() ? name : str_cat(path, "/", name);
      H5L_info_t link;
      checked(H5Lget_info(group, name.c_str(), &link, H5P_DEFAULT));
      // Another link could lead to another file.
      if (link.type != H5L_TYPE_HARD) {
        skip(key, "is a soft or external link");
        continue;
      }
      const Id object(H5Oopen(group, name.c_str(), H5P_DEFAULT));
      if (H5Iget_type(object) == H5I_GROUP) {
        visit(key, object, depth + 1);
      } else if (H5Iget_type(object) == H5I_DATASET) {
        with_context("dataset " + quote(key), [&] { add_dataset(key, object, link.u.address); });
      } else {
        skip(key, "is a named type");
      }
    }
  }

  void add_dataset(const std::string& key, hid_t dataset, haddr_t address) {
    const Id creation(H5Dget_create_plist(dataset));
    if (H5Pget_layout(creation) == H5D_VIRTUAL || H5Pget_external_count(creation) != 0)
      return skip(key, "has its data in other files");
    const Id space(H5Dget_space(dataset));
    const std::optional<DType> dtype = dtype_of_type(Id(H5Dget_type(dataset)));
    if (!dtype || H5Sget_simple_extent_type(space) == H5S_NULL)
      return skip(key, "is not an array of numbers");
    std::vector<hsize_t> shape(
        static_cast<std::size_t>(checked(H5Sget_simple_extent_ndims(space))));
    checked(H5Sget_simple_extent_dims(space, shape.data(), nullptr));
    const auto [first, is_new] = seen_.emplace(address, tensors.size());
    tensors.push_back({key, contiguous_layout({shape.begin(), shape.end()}, *dtype),
                       is_new ? std::nullopt : first->second});
    std::vector<hsize_t> chunk(H5Pget_layout(creation) == H5D_CHUNKED ? shape.size() : 0, 1);
    if (!chunk.empty())
      checked(H5Pget_chunk(creation, static_cast<int>(chunk.size()), chunk.data()));
    chunk_shapes_.emplace_back(chunk.begin(), chunk.end());
    add_attributes(key, dataset);
  }

  void add_attributes(const std::string& path, hid_t object) {
    for (const std::string& name : names_in<H5A_info_t>(object, H5Aiterate2)) {
      if (++entries_ > kMaxMembers) fail_invalid("it has more than ", kMaxMembers, " entries");
      const std::string key = path.empty() ? name : str_cat(path, "@", name);
      const std::optional<std::string> text =
          text_of(Id(H5Aopen(object, name.c_str(), H5P_DEFAULT)));
      if (text && is_utf8(key)) {
        metadata[key] = *text;
      } else {
        skip(key, "is an attribute that is not one string or number");
      }
    }
  }

  File file_;
  std::vector<Shape> chunk_shapes_;
  std::map<haddr_t, std::optional<std::size_t>> seen_;  // Groups, and datasets with their index.
  std::size_t entries_ = 0;
};

}  // namespace

std::unique_ptr<Reader> open(const std::string& path) { return std::make_unique<FileReader>(path); }

}  // namespace tensord::formats::hdf5
