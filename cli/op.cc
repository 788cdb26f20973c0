#include "cli/op.h"

#include <algorithm>
#include <optional>

#include "cli/arguments.h"
#include "client/tensor/tensor_ops.h"
#include "core/text.h"

namespace tensord::cli {
namespace {

using enum ops::Takes;

using Words = std::vector<std::optional<std::string>>;  // One for each of an op's parameters.

// Empty if the parameter must be given.
std::string default_word(const ops::Parameter& parameter) {
  switch (parameter.takes) {
    case kOperand:
    case kIndex:
    case kSlices:
    case kDim: break;
    case kReal: return to_string(Scalar(parameter.default_real));
    case kMultiplier: return "1";
    case kOptionalOperand:
    case kRounding:
    case kSeed: return "none";
  }
  return "";
}

// Such as "add_ other alpha=1".
std::string signature(const ops::Op& op) {
  std::string text(op.name);
  for (const ops::Parameter& parameter : op.parameters()) {
    const std::string word = default_word(parameter);
    text.append(" ").append(parameter.name).append(word.empty() ? "" : "=").append(word);
  }
  return text;
}

// Matches words to parameters as Python does: by position, or as NAME=VALUE.
Words match(const ops::Op& op, const std::vector<std::string>& words) {
  const auto refuse = [&op](std::string_view subject, std::string_view why) {
    return UsageError(std::string(subject).append(why) + "; the form is: " + signature(op));
  };
  const std::span parameters = op.parameters();
  Words matched(parameters.size());
  std::size_t position = 0;
  for (const std::string& word : words) {
    const std::size_t equals = word.starts_with('@') ? std::string::npos : word.find('=');
    const bool named = equals != std::string::npos;
    const std::string name = word.substr(0, equals);
    const std::size_t i =
        named ? std::ranges::find(parameters, name, &ops::Parameter::name) - parameters.begin()
              : position++;
    if (i == parameters.size())
      throw named ? refuse("there is no parameter ", quote(name))
                  : refuse("", "too many arguments");
    if (matched[i]) throw refuse(parameters[i].name, " is given twice");
    matched[i] = named ? word.substr(equals + 1) : word;
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (matched[i]) continue;
    matched[i] = default_word(parameters[i]);
    if (matched[i]->empty()) throw refuse(parameters[i].name, " is missing");
  }
  return matched;
}

bool is_none(const std::string& word) { return word == "none" || word == "None"; }

Rounding parse_rounding(const std::string& word) {
  if (is_none(word)) return Rounding::kNone;
  if (word == "trunc") return Rounding::kTrunc;
  if (word == "floor") return Rounding::kFloor;
  throw UsageError("rounding_mode is trunc or floor, not " + quote(word));
}

Scalar parse_real(const std::string& word) {
  const Scalar number = parse_scalar(word);
  if (std::holds_alternative<std::complex<double>>(number.value()))
    throw UsageError(quote(word) + " is not a real number");
  return number;
}

void run(const ops::Op& op, const Words& words, const Store& store, const Tensor& tensor) {
  std::array<std::optional<Operand>, ops::kMaxOperands> operands;
  std::vector<std::int64_t> index;  // An operand may point to it.
  ops::Options options;
  std::optional<Bundle> bundle;  // So that two of its members are of one publication.
  const auto open = [&](std::string_view text) {
    const std::string_view name = text.substr(0, text.find(':'));
    if (name == text) return store.open(name, {.readonly = true});
    if (!bundle || bundle->name() != name) bundle = store.bundle(name);
    return (*bundle)[text.substr(name.size() + 1)];
  };
  const auto operand = [&](const std::string& word, bool is_index) -> Operand {
    if (word.starts_with('@')) return open(word.substr(1));
    if (!is_index) return parse_scalar(word);
    return index = parse_shape(word);
  };
  for (std::size_t i = 0, next = 0; i < words.size(); ++i) {
    const std::string& word = *words[i];
    const ops::Takes takes = op.parameters()[i].takes;
    switch (takes) {
      case kOperand:
      case kIndex:
      case kSlices: operands.at(next) = operand(word, takes == kIndex); break;
      case kOptionalOperand:
        if (!is_none(word)) operands.at(next) = operand(word, false);
        break;
      case kReal: operands.at(next) = parse_real(word); break;
      case kDim: options.dim = parse_integer(word); break;
      case kMultiplier: options.multiplier = parse_scalar(word); break;
      case kRounding: options.rounding = parse_rounding(word); break;
      case kSeed:
        if (!is_none(word)) options.seed = parse_integer(word);
        break;
    }
    if (is_operand(takes)) ++next;
  }
  const auto& [first, second] = operands;
  internal::apply_op(tensor, {op, first ? &*first : nullptr, second ? &*second : nullptr, options});
}

}  // namespace

std::string describe_ops() {
  std::string text;
  for (const ops::Op& op : internal::all_ops()) text += "  " + signature(op) + "\n";
  return text;
}

std::function<void(const Store&, const Tensor&)> parse_op(const std::string& name,
                                                          const std::vector<std::string>& words) {
  const ops::Op* const op = internal::find_op(name);
  if (op == nullptr)
    throw UsageError("there is no op " + quote(name) + "; `tensorctl op --help` lists them");
  return [op, matched = match(*op, words)](const Store& store, const Tensor& tensor) {
    run(*op, matched, store, tensor);
  };
}

}  // namespace tensord::cli
