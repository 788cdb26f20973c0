// Reading the values that people type.
#pragma once

#include <tensord/tensord.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace tensord::cli {

// The command line is wrong, whatever the store holds. The exit status is 2.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The parts between separators, without surrounding spaces.
std::vector<std::string> split(const std::string& text, char separator);

std::int64_t parse_integer(const std::string& text);

std::uint64_t parse_version(const std::string& text);

// Seconds, such as "30" or "0.5".
Timeout parse_timeout(const std::string& text);

// "3", "-1.5e3", "inf", "true" or "1+2j".
Scalar parse_scalar(const std::string& text);

// "2,3", "2x3" or "[2, 3]". "" and "[]" have no dimensions.
Shape parse_shape(const std::string& text);

// Applies Python's indexing, such as "0,2:10:2".
Tensor apply_slice(Tensor tensor, const std::string& text);

// For one index, or START:STOP.
Rows apply_slice(const Table& table, const std::string& text);

}  // namespace tensord::cli
