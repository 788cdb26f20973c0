#include "formats/hdf5/attributes.h"

#include <cmath>
#include <cstring>
#include <deque>

#include "core/cast.h"
#include "core/contents.h"
#include "core/fail.h"
#include "core/parse_number.h"
#include "formats/latin1.h"

namespace tensord::formats::hdf5 {
namespace {

constexpr std::size_t kMaxAttributeNameBytes = 60'000;  // HDF5 gives its length 16 bits.

template <typename T>
T load_unaligned(const std::byte* data) {
  T value;
  std::memcpy(static_cast<void*>(&value), data, sizeof value);
  return value;
}

template <typename T>
void store_unaligned(const T& value, std::byte* data) {
  std::memcpy(data, static_cast<const void*>(&value), sizeof value);
}

// Refuses more than a bundle's metadata could show.
std::size_t bytes_of_values(const Json& type, Dims shape) {
  check_shape(shape, DType::kUInt8);
  const auto count = static_cast<std::size_t>(numel(shape));
  if (count > kMaxMetadataBytes / size_of(type))
    fail(ErrorCode::kUnsupported, "it is larger than ", format_bytes(kMaxMetadataBytes));
  return count * size_of(type);
}

// Opaque values and long doubles are shown as lists of their bytes.
bool is_shown_as_bytes(const Json& type) {
  return class_of(type) == "opaque" || (type.is_string() && !dtype_of(type));
}

// Makes text of values in memory.
class Printer {
 public:
  Printer(const PathsByAddress& paths, bool as_latin1) : paths_(paths), as_latin1_(as_latin1) {}

  // Nothing if a string is not UTF-8.
  std::optional<std::string> text(const Json& type, Dims shape, const std::byte* data) {
    if (numel(shape) == 0) return "[]";
    const Json shown = numel(shape) == 1 ? value(type, data) : values(type, shape, data);
    if (!is_utf8_) return std::nullopt;
    if (numel(shape) == 1 && class_of(type) == "string") return shown.get<std::string>();
    if (numel(shape) > 1 || !dtype_of(type) || shown.is_boolean()) return shown.dump();
    if (class_of(type) != "record")
      return to_string(load_number(type.is_string() ? type : type[1], data));
    const Json& part = type[2][0][2];
    return to_string(std::complex(cast<double>(load_number(part, data)),
                                  cast<double>(load_number(part, data + size_of(part)))));
  }

 private:
  Json values(const Json& type, Dims shape, const std::byte* data) {
    if (shape.empty()) return value(type, data);
    const std::size_t step = size_of(type) * numel(shape.subspan(1));
    Json list = Json::array();
    for (std::int64_t i = 0; i < shape[0]; ++i)
      list.push_back(values(type, shape.subspan(1), data + i * step));
    return list;
  }

  Json value(const Json& type, const std::byte* data) {
    const std::string_view kind = class_of(type);
    if (is_shown_as_bytes(type))
      return values("|u1", Shape{static_cast<std::int64_t>(size_of(type))}, data);
    if (kind == "number") return number(load_number(type, data));
    if (kind == "enum" && dtype_of(type) == DType::kBool) return *data != std::byte{0};
    if (kind == "enum" || kind == "bits") return value(type[1], data);
    if (kind == "string") return string(type, data);
    if (kind == "array") return values(type[1], type[2].get<Shape>(), data);
    if (kind == "list") {
      const auto list = load_unaligned<hvl_t>(data);
      return values(type[1], Shape{static_cast<std::int64_t>(list.len)},
                    static_cast<const std::byte*>(list.p));
    }
    if (kind == "reference") {
      const auto path = paths_.find(load_unaligned<hobj_ref_t>(data));
      return path != paths_.end() ? Json(path->second) : Json();
    }
    Json fields = Json::array();
    for (const Json& field : type[2])
      fields.push_back(value(field[2], data + field[1].get<std::size_t>()));
    return fields;
  }

  static Json number(const Scalar& scalar) {
    if (const auto* const real = std::get_if<double>(&scalar.value()))
      return std::isfinite(*real) ? Json(*real) : Json(to_string(scalar));
    if (const auto* const large = std::get_if<std::uint64_t>(&scalar.value())) return *large;
    return cast<std::int64_t>(scalar);
  }

  Json string(const Json& type, const std::byte* data) {
    std::string_view text(reinterpret_cast<const char*>(data), size_of(type));
    if (is_variable_string(type)) {
      const char* const start = load_unaligned<const char*>(data);
      text = start != nullptr ? start : "";
    } else if (type[3] == H5T_STR_NULLTERM) {
      text = text.substr(0, text.find('\0'));
    } else {
      text = text.substr(0, text.find_last_not_of(type[3] == H5T_STR_SPACEPAD ? ' ' : '\0') + 1);
    }
    if (as_latin1_) return utf8_from_latin1(text);
    is_utf8_ = is_utf8_ && is_utf8(text);
    return text;
  }

  const PathsByAddress& paths_;
  bool as_latin1_;
  bool is_utf8_ = true;
};

// Makes values in memory of what a Printer wrote. Of other text it makes something else, or throws
// Error or Json::exception.
class Scanner {
 public:
  Scanner(hid_t object, bool as_latin1) : object_(object), as_latin1_(as_latin1) {}

  // They last as long as the Scanner.
  const std::byte* scan(const Json& type, Dims shape, const std::string& text) {
    std::byte* const data = allocate(bytes_of_values(type, shape));
    if (numel(shape) == 1) put(type, parse_one(type, text), data);
    if (numel(shape) > 1) put_all(type, shape, Json::parse(text), data);
    return data;
  }

  PathsByAddress paths;  // Of the references that it has met.

 private:
  static Json parse_one(const Json& type, const std::string& text) {
    if (class_of(type) == "string") return text;
    if (class_of(type) == "record" && dtype_of(type)) {  // Such as 1.5-2j.
      double real = 0;
      std::string_view imaginary(std::from_chars(text.data(), text.data() + text.size(), real).ptr);
      if (imaginary.starts_with('+')) imaginary.remove_prefix(1);
      return Json::array({real, imaginary.substr(0, imaginary.find('j'))});
    }
    Json parsed = Json::parse(text, nullptr, false);
    return parsed.is_discarded() ? Json(text) : std::move(parsed);
  }

  std::byte* allocate(std::size_t bytes) {
    if ((allocated_ += bytes) > 4 * kMaxMetadataBytes) fail_invalid("it is too large");
    return buffers_.emplace_back(bytes + 1).data();
  }

  void put_all(const Json& type, Dims shape, const Json& list, std::byte* data) {
    if (shape.empty()) return put(type, list, data);
    const std::size_t step = size_of(type) * numel(shape.subspan(1));
    for (std::int64_t i = 0; i < shape[0]; ++i)
      put_all(type, shape.subspan(1), list.at(i), data + i * step);
  }

  void put(const Json& type, const Json& value, std::byte* data) {
    const std::string_view kind = class_of(type);
    if (is_shown_as_bytes(type))
      return put_all("|u1", Shape{static_cast<std::int64_t>(size_of(type))}, value, data);
    if (kind == "number") return store_number(type, number(value), data);
    if (kind == "enum" || kind == "bits") return put(type[1], value, data);
    if (kind == "string") return put_string(type, value.get<std::string>(), data);
    if (kind == "array") return put_all(type[1], type[2].get<Shape>(), value, data);
    if (kind == "list") {
      const Shape shape = {std::ssize(value)};
      std::byte* const elements = allocate(bytes_of_values(type[1], shape));
      put_all(type[1], shape, value, elements);
      return store_unaligned(hvl_t{value.size(), elements}, data);
    }
    if (kind == "reference") {
      if (value.is_null()) return;
      const std::string path = value;
      hobj_ref_t address = 0;
      checked(H5Rcreate(&address, object_, path.c_str(), H5R_OBJECT, -1));
      paths[address] = path;
      return store_unaligned(address, data);
    }
    for (std::size_t i = 0; const Json& field : type[2])
      put(field[2], value.at(i++), data + field[1].get<std::size_t>());
  }

  static Scalar number(const Json& value) {
    if (value.is_boolean()) return value.get<bool>();
    if (value.is_number_unsigned()) return value.get<std::uint64_t>();
    if (value.is_number_integer()) return value.get<std::int64_t>();
    if (value.is_string()) return parse_number<double>(value.get<std::string>()).value_or(0);
    return value.get<double>();
  }

  void put_string(const Json& type, std::string text, std::byte* data) {
    if (as_latin1_) text = latin1_from_utf8(text);
    if (is_variable_string(type)) {
      std::byte* const start = allocate(text.size());
      store_unaligned(start, data);
      data = start;
    } else {
      text.resize(size_of(type), type[3] == H5T_STR_SPACEPAD ? ' ' : '\0');
    }
    std::ranges::copy(std::as_bytes(std::span(text)), data);
  }

  hid_t object_;
  bool as_latin1_;
  std::deque<std::vector<std::byte>> buffers_;  // Zeros at first, with one to end a string.
  std::size_t allocated_ = 0;
};

void create_attribute(hid_t object, const std::string& name, hid_t type, hid_t space,
                      const void* data) {
  const Id creation(H5Pcreate(H5P_ATTRIBUTE_CREATE));
  checked(H5Pset_char_encoding(creation, H5T_CSET_UTF8));
  checked(H5Awrite(Id(H5Acreate2(object, name.c_str(), type, space, creation, H5P_DEFAULT)), type,
                   data));
}

// False if the text does not fit the form.
bool write_in_form(hid_t object, const std::string& name, const std::string& text,
                   const Json& form) {
  bool fits = false;
  try {
    const Id noted = make_type(form.at(0));
    check_storable(noted);
    const Json type = describe(noted);
    const bool has_value = !form.at(1).is_null();
    const Shape shape = has_value ? form[1].get<Shape>() : Shape{0};
    const bool as_latin1 = form.at(2);
    Scanner scanner(object, as_latin1);
    const std::byte* const data = scanner.scan(type, shape, text);
    fits = (has_value ? Printer(scanner.paths, as_latin1).text(type, shape, data) : "") == text;
    if (fits) {
      create_attribute(object, name, make_type(type),
                       has_value ? space_of(shape) : Id(H5Screate(H5S_NULL)), data);
    }
  } catch (const Error&) {
    if (fits) throw;
  } catch (const Json::exception&) {  // It does not fit.
  }
  return fits;
}

}  // namespace

Json plain_form() {
  return Json::array({Json::array({"string", 0, int{H5T_CSET_UTF8}, int{H5T_STR_NULLTERM}}),
                      Json::array(), false});
}

Attribute read_attribute(hid_t object, const std::string& name, const PathsByAddress& paths) {
  const Id attribute(H5Aopen(object, name.c_str(), H5P_DEFAULT));
  const Json type = describe(Id(H5Aget_type(attribute)));
  const Id space(H5Aget_space(attribute));
  const std::optional<Shape> shape = shape_of(space);
  if (!shape) return {"", Json::array({type, nullptr, false})};

  const Id made = make_type(type);
  Values values(made, space, bytes_of_values(type, *shape));
  checked(H5Aread(attribute, made, values.data()));
  std::optional<std::string> text = Printer(paths, false).text(type, *shape, values.data());
  const bool as_latin1 = !text;
  if (as_latin1) text = Printer(paths, true).text(type, *shape, values.data());
  return {std::move(text).value(), Json::array({type, *shape, as_latin1})};
}

bool write_attribute(hid_t object, const std::string& name, const std::string& text,
                     const Json* form) {
  if (name.empty() || name.size() > kMaxAttributeNameBytes || name.find('\0') != std::string::npos)
    return false;
  if (checked(H5Aexists(object, name.c_str())) > 0) return true;
  if (form != nullptr && write_in_form(object, name, text, *form)) return true;
  if (text.find('\0') != std::string::npos) return false;
  const char* const start = text.c_str();
  create_attribute(object, name, make_type(plain_form()[0]), space_of({}),
                   static_cast<const void*>(&start));
  return true;
}

}  // namespace tensord::formats::hdf5
