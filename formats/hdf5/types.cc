#include "formats/hdf5/types.h"

#include <algorithm>
#include <bit>

#include "core/cast.h"
#include "core/fail.h"
#include "core/parse_number.h"

namespace tensord::formats::hdf5 {
namespace {

constexpr int kMaxTypeDepth = 24;
constexpr std::size_t kMaxTypeBytes = INT32_MAX;
constexpr std::size_t kMaxTypeMembers = 16384;  // No more fit in a file, and each adds a search.

template <typename... Parts>
[[noreturn]] void refuse_type(const Parts&... parts) {
  fail(ErrorCode::kUnsupported, parts...);
}

const std::string& string_in(const Json& value) { return value.get_ref<const std::string&>(); }

std::string number_code(bool big_endian, const char* kind, std::size_t size) {
  return str_cat(size == 1 ? "|" : big_endian ? ">" : "<", kind, size);
}

Json bool_names() { return {{"FALSE", 0}, {"TRUE", 1}}; }
Json bool_type() { return Json::array({"enum", "|i1", bool_names()}); }

Json complex_type(const Json& part, const char* real = "r", const char* imaginary = "i") {
  const std::size_t size = size_of(part);
  return Json::array(
      {"record", 2 * size,
       Json::array({Json::array({real, 0, part}), Json::array({imaginary, size, part})})});
}

// The code, if it is a complex number with parts of those names.
std::optional<std::string> complex_code(const Json& type, const char* real, const char* imaginary) {
  if (class_of(type) != "record" || type[2].size() != 2) return std::nullopt;
  const Json& part = type[2][0][2];
  if (!part.is_string() || string_in(part)[1] != 'f' || size_of(part) < 4 ||
      type != complex_type(part, real, imaginary))
    return std::nullopt;
  return number_code(string_in(part)[0] == '>', "c", size_of(type));
}

bool is_bool(const Json& type) {
  return class_of(type) == "enum" && size_of(type) == 1 && type[2] == bool_names();
}

// Takes over a name that libhdf5 has allocated.
std::string take_name(char* allocated) {
  const std::unique_ptr<char, herr_t (*)(void*)> owner(allocated, H5free_memory);
  if (allocated == nullptr) fail_library();
  if (!is_utf8(allocated))
    refuse_type("its type has the name ", quote(allocated), ", which is not UTF-8");
  return allocated;
}

Json describe_number(hid_t type, ByteOrder order) {
  const bool big_endian = order == ByteOrder::kAsStored && H5Tget_order(type) == H5T_ORDER_BE;
  const std::size_t size = std::bit_ceil(H5Tget_size(type));
  if (H5Tget_class(type) != H5T_FLOAT) {
    if (size > 8) refuse_type("it holds integers of ", H5Tget_size(type), " bytes");
    const bool is_signed = H5Tget_class(type) == H5T_INTEGER && H5Tget_sign(type) != H5T_SGN_NONE;
    return number_code(big_endian, is_signed ? "i" : "u", size);
  }
  if (H5Tget_precision(type) > H5Tget_precision(H5T_NATIVE_LDOUBLE))
    refuse_type("it holds floats of ", H5Tget_precision(type), " bits");
  const bool is_half = size == 2 && H5Tget_ebias(type) == 15;  // And not a bfloat16.
  return number_code(big_endian, "f", is_half ? 2 : std::clamp<std::size_t>(size, 4, 16));
}

Json describe_enum(hid_t type, ByteOrder order) {
  const Id base(H5Tget_super(type));
  const Json stored = describe_number(base, ByteOrder::kAsStored);
  Json names = Json::object();
  for (int i = 0; i < checked(H5Tget_nmembers(type)); ++i) {
    Element element;
    checked(H5Tget_member_value(type, i, element.bytes.data()));
    names[take_name(H5Tget_member_name(type, i))] =
        cast<std::int64_t>(load_number(stored, element.bytes.data()));
  }
  return Json::array({"enum", describe_number(base, order), std::move(names)});
}

Json describe_at(hid_t type, ByteOrder order, int depth) {
  if (depth > kMaxTypeDepth) refuse_type("its type nests more than ", kMaxTypeDepth, " deep");
  const std::size_t size = H5Tget_size(type);
  if (size > kMaxTypeBytes) refuse_type("each of its elements has ", format_bytes(size));
  const auto inner = [&](hid_t part) { return describe_at(Id(part), order, depth + 1); };
  switch (H5Tget_class(type)) {
    case H5T_INTEGER:
    case H5T_FLOAT: return describe_number(type, order);
    case H5T_BITFIELD: return Json::array({"bits", describe_number(type, order)});
    case H5T_ENUM: {
      Json flags = describe_enum(type, order);
      return depth == 0 && flags[2] == bool_names() ? bool_type() : flags;
    }
    case H5T_STRING:
      return Json::array({"string", checked(H5Tis_variable_str(type)) > 0 ? 0 : size,
                          int{H5Tget_cset(type)}, int{H5Tget_strpad(type)}});
    case H5T_OPAQUE: return Json::array({"opaque", size, take_name(H5Tget_tag(type))});
    case H5T_COMPOUND: {
      std::map<std::size_t, Json> by_offset;
      for (int i = 0; i < checked(H5Tget_nmembers(type)); ++i) {
        const std::size_t offset = H5Tget_member_offset(type, i);
        by_offset[offset] = Json::array(
            {take_name(H5Tget_member_name(type, i)), offset, inner(H5Tget_member_type(type, i))});
      }
      Json fields = Json::array();
      for (auto& [offset, field] : by_offset) fields.push_back(std::move(field));
      return Json::array({"record", size, std::move(fields)});
    }
    case H5T_ARRAY: {
      std::vector<hsize_t> shape(static_cast<std::size_t>(checked(H5Tget_array_ndims(type))));
      checked(H5Tget_array_dims2(type, shape.data()));
      return Json::array({"array", inner(H5Tget_super(type)), shape});
    }
    case H5T_VLEN: return Json::array({"list", inner(H5Tget_super(type))});
    case H5T_REFERENCE:
      if (H5Tequal(type, H5T_STD_REF_OBJ) > 0) return Json::array({"reference"});
      refuse_type("it holds references to regions");
    default: refuse_type("its type is of HDF5's class ", int{H5Tget_class(type)});
  }
}

Id make_number(const std::string& code, bool is_bitfield) {
  const std::map<std::string_view, hid_t> natives = {
      {"u1", is_bitfield ? H5T_NATIVE_B8 : H5T_NATIVE_UINT8},
      {"u2", is_bitfield ? H5T_NATIVE_B16 : H5T_NATIVE_UINT16},
      {"u4", is_bitfield ? H5T_NATIVE_B32 : H5T_NATIVE_UINT32},
      {"u8", is_bitfield ? H5T_NATIVE_B64 : H5T_NATIVE_UINT64},
      {"i1", H5T_NATIVE_INT8},
      {"i2", H5T_NATIVE_INT16},
      {"i4", H5T_NATIVE_INT32},
      {"i8", H5T_NATIVE_INT64},
      {"f2", H5T_NATIVE_FLOAT},
      {"f4", H5T_NATIVE_FLOAT},
      {"f8", H5T_NATIVE_DOUBLE},
      {"f16", H5T_NATIVE_LDOUBLE}};
  const auto native = natives.find(std::string_view(code).substr(code.empty() ? 0 : 1));
  if (native == natives.end()) refuse_type("HDF5 has no type for ", quote(code));
  Id type(H5Tcopy(native->second));
  if (native->first == "f2") {
    checked(H5Tset_fields(type, 15, 10, 5, 0, 10));
    checked(H5Tset_size(type, 2));
    checked(H5Tset_ebias(type, 15));
  }
  if (code[0] == '>') checked(H5Tset_order(type, H5T_ORDER_BE));
  return type;
}

std::size_t checked_size(const Json& size) {
  if (!size.is_number_integer() || size.get<std::size_t>() > kMaxTypeBytes)
    refuse_type("a size in its type is out of range");
  return size;
}

Id make_at(const Json& type, Padding padding, int depth) {
  if (depth > kMaxTypeDepth) refuse_type("its type nests more than ", kMaxTypeDepth, " deep");
  const auto inner = [&](const Json& part) { return make_at(part, padding, depth + 1); };
  const std::string_view kind = class_of(type);
  if (kind == "number") return make_number(string_in(type), false);
  if (kind == "bits") return make_number(string_in(type.at(1)), true);
  if (kind == "list") return Id(H5Tvlen_create(inner(type.at(1))));
  if (kind == "reference") return Id(H5Tcopy(H5T_STD_REF_OBJ));
  if ((kind == "enum" || kind == "record") && type.at(2).size() > kMaxTypeMembers)
    refuse_type("its type has more than ", kMaxTypeMembers, " members");
  if (kind == "enum") {
    Id made(H5Tenum_create(make_number(string_in(type.at(1)), false)));
    for (const auto& [name, value] : type.at(2).items()) {
      Element element;
      store_number(type[1], value.get<std::int64_t>(), element.bytes.data());
      checked(H5Tenum_insert(made, name.c_str(), element.bytes.data()));
    }
    return made;
  }
  if (kind == "array") {
    const Id base = inner(type.at(1));
    std::vector<hsize_t> shape;
    std::size_t size = H5Tget_size(base);
    for (const Json& length : type.at(2))
      size = checked_size(size * shape.emplace_back(checked_size(length)));
    return Id(H5Tarray_create2(base, static_cast<unsigned>(shape.size()), shape.data()));
  }
  const std::size_t size = checked_size(type.at(1));
  if (kind == "string") {
    Id made(H5Tcopy(H5T_C_S1));
    checked(H5Tset_size(made, size == 0 ? H5T_VARIABLE : size));
    checked(H5Tset_cset(made, type.at(2) == H5T_CSET_UTF8 ? H5T_CSET_UTF8 : H5T_CSET_ASCII));
    H5T_str_t ending = type.at(3) == H5T_STR_NULLTERM ? H5T_STR_NULLTERM : H5T_STR_NULLPAD;
    if (padding == Padding::kAsDescribed && type[3] == H5T_STR_SPACEPAD) ending = H5T_STR_SPACEPAD;
    if (padding == Padding::kZeros && size > 0) ending = H5T_STR_NULLPAD;
    checked(H5Tset_strpad(made, ending));
    return made;
  }
  if (kind == "opaque") {
    Id made(H5Tcreate(H5T_OPAQUE, size));
    checked(H5Tset_tag(made, string_in(type.at(2)).c_str()));
    return made;
  }
  Id record(H5Tcreate(H5T_COMPOUND, size));
  for (const Json& field : type.at(2)) {
    checked(H5Tinsert(record, string_in(field.at(0)).c_str(), checked_size(field.at(1)),
                      inner(field.at(2))));
  }
  return record;
}

// As Python's repr() spells it, or nearly.
std::string python_string(std::string_view text) {
  std::string spelled = "'";
  for (const char c : text) {
    if (c == '\'' || c == '\\') spelled += '\\';
    spelled += static_cast<unsigned char>(c) < 0x20 ? printable({&c, 1}) : std::string(1, c);
  }
  return spelled + "'";
}

// What follows a field's name.
std::string field_descr(const Json& type) {
  if (class_of(type) != "array") return descr_for(type);
  const bool nests = class_of(type[1]) == "array";
  std::string text = str_cat(nests ? "(" : "", field_descr(type[1]), nests ? "), (" : ", (");
  for (std::size_t d = 0; d < type[2].size(); ++d)
    text += str_cat(d > 0 ? ", " : "", type[2][d].get<std::int64_t>());
  return text + (type[2].size() == 1 ? ",)" : ")");
}

Json type_of_value(const ValueType& value) {
  const auto count = static_cast<std::size_t>(numel(value.shape));
  if (value.size == 0) refuse_type("HDF5 has no empty type");
  const std::size_t size = static_cast<std::size_t>(value.size) / count;
  Json type = value.code;
  if (value.code.empty()) {
    Json fields = Json::array();
    for (std::int64_t offset = 0; const ValueType& field : value.fields) {
      if (!field.name.empty())
        fields.push_back(Json::array({field.name, offset, type_of_value(field)}));
      offset += field.size;
    }
    type = Json::array({"record", size, std::move(fields)});
  } else if (value.dtype == DType::kBool) {
    type = bool_type();
  } else if (value.code[1] == 'c') {
    type = complex_type(number_code(value.code[0] == '>', "f", size / 2));
  } else if (value.code[1] == 'S') {
    type = Json::array({"string", size, int{H5T_CSET_ASCII}, int{H5T_STR_NULLPAD}});
  } else if (value.code[1] == 'V') {
    type = Json::array({"opaque", size, ""});
  }
  return value.shape.empty() ? type : Json::array({"array", type, value.shape});
}

}  // namespace

Json describe(hid_t type, ByteOrder order) { return describe_at(type, order, 0); }
Id make_type(const Json& type, Padding padding) { return make_at(type, padding, 0); }

void check_storable(hid_t type) {
  std::size_t bytes = 0;
  checked(H5Tencode(type, nullptr, &bytes));
  if (bytes > UINT16_MAX - 8) refuse_type("its type takes ", bytes, " bytes to describe");
}

std::string_view class_of(const Json& type) {
  return type.is_string() ? std::string_view("number") : string_in(type.at(0));
}

bool is_variable_string(const Json& type) { return class_of(type) == "string" && type[1] == 0; }

std::size_t size_of(const Json& type) {
  const std::string_view kind = class_of(type);
  if (kind == "number")
    return parse_number<std::size_t>(std::string_view(string_in(type)).substr(2)).value_or(0);
  if (kind == "bits" || kind == "enum") return size_of(type[1]);
  if (kind == "array") return size_of(type[1]) * numel(type[2].get<Shape>());
  if (kind == "list") return sizeof(hvl_t);
  if (kind == "reference") return sizeof(hobj_ref_t);
  return is_variable_string(type) ? sizeof(char*) : type[1].get<std::size_t>();
}

std::optional<DType> dtype_of(const Json& type) {
  if (is_bool(type)) return DType::kBool;
  if (class_of(type) == "bits" || class_of(type) == "enum") return dtype_of(type[1]);
  std::optional<std::string> code =
      type.is_string() ? string_in(type) : complex_code(type, "r", "i");
  if (!code) code = complex_code(type, "real", "imag");
  return code ? find_dtype(&DTypeInfo::npy, code->substr(1)) : std::nullopt;
}

std::string descr_for(const Json& type) {
  const std::string_view kind = class_of(type);
  if (kind == "number") return python_string(string_in(type));
  if (kind == "bits" || kind == "enum") return is_bool(type) ? "'|b1'" : descr_for(type[1]);
  if (kind == "reference") refuse_type("it holds references to other objects");
  if (kind == "list" || is_variable_string(type))
    refuse_type("its elements, or parts of them, vary in length");
  if (kind == "array") refuse_type("its elements are arrays of arrays");
  if (kind != "record") return str_cat(kind == "string" ? "'|S" : "'|V", size_of(type), "'");
  if (const auto code = complex_code(type, "r", "i")) return python_string(*code);
  std::string text;
  std::size_t end = 0;
  const auto add = [&](std::string_view name, const std::string& descr) {
    text += str_cat(text.empty() ? "(" : ", (", python_string(name), ", ", descr, ")");
  };
  const auto pad_to = [&](std::size_t offset) {
    if (offset > end) add("", str_cat("'|V", offset - end, "'"));
  };
  for (const Json& field : type[2]) {
    pad_to(field[1]);
    add(string_in(field[0]), field_descr(field[2]));
    end = field[1].get<std::size_t>() + size_of(field[2]);
  }
  pad_to(size_of(type));
  return str_cat("[", text, "]");
}

Json type_for(DType dtype) {
  const DTypeInfo& info = info_of(dtype);
  if (info.npy.empty()) refuse_type("HDF5 cannot hold ", dtype, "; use safetensors");
  return type_of_value({.code = str_cat(info.size == 1 ? "|" : "<", info.npy),
                        .dtype = dtype,
                        .size = static_cast<std::int64_t>(info.size)});
}

std::optional<Json> type_for(std::string_view descr) {
  const std::optional<ValueType> value = parse_descr(descr);
  try {
    if (!value) return std::nullopt;
    const Id made = make_type(type_of_value(*value));
    check_storable(made);
    Json type = describe(made);
    if (!dtype_of(type) && descr_for(type) == descr) return type;
  } catch (const Error&) {  // HDF5 lacks some part of it.
  }
  return std::nullopt;
}

Scalar load_number(const Json& type, const std::byte* data) {
  Element element;
  const std::span bytes(element.bytes.data(), size_of(type));
  std::copy_n(data, bytes.size(), bytes.begin());
  if (string_in(type)[0] == '>') std::ranges::reverse(bytes);
  return load_scalar(bytes.data(), dtype_of(type).value());
}

void store_number(const Json& type, const Scalar& value, std::byte* data) {
  const std::span bytes(data, size_of(type));
  std::copy_n(to_element(value, dtype_of(type).value()).bytes.begin(), bytes.size(), data);
  if (string_in(type)[0] == '>') std::ranges::reverse(bytes);
}

}  // namespace tensord::formats::hdf5
