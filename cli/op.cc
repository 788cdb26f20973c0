#include "cli/op.h"

#include <algorithm>
#include <map>
#include <optional>

#include "cli/arguments.h"

namespace tensord::cli {
namespace {

using Words = std::map<std::string, std::string>;  // By parameter.

// An op's words, as the types that it asks for.
class Arguments {
 public:
  Arguments(const Store& store, Words words) : words_(std::move(words)) {
    for (const auto& [name, word] : words_) {
      if (word.starts_with('@')) tensors_[name] = store.open(word.substr(1), {.readonly = true});
    }
  }

  Scalar scalar(const std::string& name) const { return parse_scalar(words_.at(name)); }
  std::int64_t integer(const std::string& name) const { return parse_integer(words_.at(name)); }

  double real(const std::string& name) const {
    return std::visit(
        [&]<typename T>(T value) -> double {
          if constexpr (std::is_arithmetic_v<T>) return static_cast<double>(value);
          throw UsageError(name + " must be a real number");
        },
        scalar(name).value());
  }

  Operand operand(const std::string& name) const {
    return tensors_.contains(name) ? Operand(tensors_.at(name)) : Operand(scalar(name));
  }

  Operand index() {
    if (tensors_.contains("index")) return tensors_.at("index");
    index_ = parse_shape(words_.at("index"));
    return index_;
  }

  std::optional<Operand> bound(const std::string& name) const {
    return is_none(name) ? std::nullopt : std::optional(operand(name));
  }

  std::optional<std::uint64_t> seed() const {
    return is_none("seed") ? std::nullopt
                           : std::optional(static_cast<std::uint64_t>(integer("seed")));
  }

  Rounding rounding() const {
    const std::string& mode = words_.at("rounding_mode");
    if (is_none("rounding_mode")) return Rounding::kNone;
    if (mode != "trunc" && mode != "floor")
      throw UsageError("rounding_mode is trunc or floor, not \"" + mode + "\"");
    return mode == "trunc" ? Rounding::kTrunc : Rounding::kFloor;
  }

 private:
  bool is_none(const std::string& name) const {
    return words_.at(name) == "none" || words_.at(name) == "None";
  }

  Words words_;
  std::map<std::string, Tensor> tensors_;
  std::vector<std::int64_t> index_;
};

struct Op {
  std::string signature;  // The name, then the parameters with their defaults.
  void (*apply)(const Tensor&, Arguments&);
};

const std::vector<Op>& all_ops() {
  using T = const Tensor&;
  using A = Arguments&;
  static const std::vector<Op> ops = {
      {"fill_ value", [](T t, A a) { t.fill_(a.operand("value")); }},
      {"zero_", [](T t, A) { t.zero_(); }},
      {"copy_ src", [](T t, A a) { t.copy_(a.operand("src")); }},
      {"add_ other alpha=1", [](T t, A a) { t.add_(a.operand("other"), a.scalar("alpha")); }},
      {"sub_ other alpha=1", [](T t, A a) { t.sub_(a.operand("other"), a.scalar("alpha")); }},
      {"mul_ other", [](T t, A a) { t.mul_(a.operand("other")); }},
      {"div_ other rounding_mode=none", [](T t, A a) { t.div_(a.operand("other"), a.rounding()); }},
      {"neg_", [](T t, A) { t.neg_(); }},
      {"abs_", [](T t, A) { t.abs_(); }},
      {"sqrt_", [](T t, A) { t.sqrt_(); }},
      {"exp_", [](T t, A) { t.exp_(); }},
      {"log_", [](T t, A) { t.log_(); }},
      {"pow_ exponent", [](T t, A a) { t.pow_(a.operand("exponent")); }},
      {"relu_", [](T t, A) { t.relu_(); }},
      {"clamp_ min=none max=none", [](T t, A a) { t.clamp_(a.bound("min"), a.bound("max")); }},
      {"lerp_ end weight", [](T t, A a) { t.lerp_(a.operand("end"), a.operand("weight")); }},
      {"addcmul_ tensor1 tensor2 value=1",
       [](T t, A a) { t.addcmul_(a.operand("tensor1"), a.operand("tensor2"), a.scalar("value")); }},
      {"addcdiv_ tensor1 tensor2 value=1",
       [](T t, A a) { t.addcdiv_(a.operand("tensor1"), a.operand("tensor2"), a.scalar("value")); }},
      {"masked_fill_ mask value",
       [](T t, A a) { t.masked_fill_(a.operand("mask"), a.operand("value")); }},
      {"index_add_ dim index source alpha=1",
       [](T t, A a) {
         t.index_add_(a.integer("dim"), a.index(), a.operand("source"), a.scalar("alpha"));
       }},
      {"index_copy_ dim index source",
       [](T t, A a) { t.index_copy_(a.integer("dim"), a.index(), a.operand("source")); }},
      {"uniform_ from=0 to=1 seed=none",
       [](T t, A a) { t.uniform_(a.real("from"), a.real("to"), a.seed()); }},
      {"normal_ mean=0 std=1 seed=none",
       [](T t, A a) { t.normal_(a.real("mean"), a.real("std"), a.seed()); }},
      {"clear_torn", [](T t, A) { t.clear_torn(); }},
  };
  return ops;
}

// Matches words to parameters as Python does: by position, or as NAME=VALUE.
Words bind(const Op& op, const std::vector<std::string>& words) {
  const auto refuse = [&op](const std::string& why) {
    return UsageError(why + "; the form is: " + op.signature);
  };
  const std::vector<std::string> signature = split(op.signature, ' ');
  std::vector<std::vector<std::string>> parameters;  // A name, and perhaps a default.
  for (std::size_t i = 1; i < signature.size(); ++i) parameters.push_back(split(signature[i], '='));

  Words bound;
  std::size_t position = 0;
  for (const std::string& word : words) {
    const std::size_t equals = word.starts_with('@') ? std::string::npos : word.find('=');
    const bool named = equals != std::string::npos;
    if (!named && position == parameters.size()) throw refuse("too many arguments");
    const std::string name = named ? word.substr(0, equals) : parameters[position++][0];
    if (std::none_of(parameters.begin(), parameters.end(),
                     [&](const auto& known) { return known[0] == name; })) {
      throw refuse("there is no parameter \"" + name + "\"");
    }
    if (!bound.emplace(name, named ? word.substr(equals + 1) : word).second)
      throw refuse(name + " is given twice");
  }
  for (const std::vector<std::string>& parameter : parameters) {
    if (bound.contains(parameter[0])) continue;
    if (parameter.size() == 1) throw refuse(parameter[0] + " is missing");
    bound[parameter[0]] = parameter[1];
  }
  return bound;
}

}  // namespace

std::string describe_ops() {
  std::string text;
  for (const Op& op : all_ops()) text += "  " + op.signature + "\n";
  return text;
}

std::function<void(const Store&, const Tensor&)> parse_op(const std::string& op,
                                                          const std::vector<std::string>& words) {
  const auto found = std::find_if(all_ops().begin(), all_ops().end(), [&op](const Op& known) {
    return split(known.signature, ' ')[0] == op;
  });
  if (found == all_ops().end())
    throw UsageError("there is no op \"" + op + "\"; `tensorctl op --help` lists them");
  return [apply = found->apply, bound = cli::bind(*found, words)](const Store& store,
                                                                  const Tensor& tensor) {
    Arguments arguments(store, bound);
    apply(tensor, arguments);
  };
}

}  // namespace tensord::cli
