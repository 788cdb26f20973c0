#pragma once

#include <tensord/dtype.h>

#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace tensord::internal {

// The dtypes that a bundle's members get when the caller asks for floats of some dtype.
//
// A quantized weight means nothing without its scales, and rounding either ruins the model, so both
// stay as they are. Files do not mark them: they are known by their dtypes and their usual names.
class Conversion {
 public:
  explicit Conversion(std::optional<DType> floats) : floats_(floats) {}

  // To be told of every member before of() is asked.
  void survey(std::string_view key, DType dtype);

  DType of(std::string_view key, DType dtype) const;

 private:
  std::optional<DType> floats_;
  std::set<std::string, std::less<>> quantized_modules_;
  std::set<std::string, std::less<>> packed_weights_;  // Whose dtype may be a float's all the same.
};

}  // namespace tensord::internal
