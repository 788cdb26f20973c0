// `tensorctl op`: an in-place op from words.
#pragma once

#include <tensord/tensord.h>

#include <functional>
#include <string>
#include <vector>

namespace tensord::cli {

// The ops and their parameters, for --help.
std::string describe_ops();

// Checks the words, which needs no daemon. The result applies the op to a tensor.
std::function<void(const Store&, const Tensor&)> parse_op(const std::string& name,
                                                          const std::vector<std::string>& words);

}  // namespace tensord::cli
