// The slots that a channel hands out to Python.
#pragma once

#include "python/src/bridge.h"

namespace tensord::python {

// A channel, and what its arrays are made from. Going by way of a Tensor takes as long as a round
// trip.
struct Ring {
  explicit Ring(const Channel& opened) : channel(opened), fields(opened.fields()) {}

  Channel channel;
  std::vector<MemberSpec> fields;
  nb::object dtype;  // NumPy's, of its only field, once an array has been asked for.
};

// A Slot or a Message, and the Ring that it is from.
template <typename View>
struct Held {
  const View& get() const {
    if (!view)
      raise("InvalidArgument",
            "the slot has been committed or released, and may hold another message by now");
    return *view;
  }

  Tensor field(std::optional<std::string_view> key) {
    has_lent_tensor = true;
    return key ? get()[*key] : get().tensor();
  }

  nb::object ring;
  std::optional<View> view;
  bool has_lent_tensor = false;
};

struct Sending : Held<Slot> {
  std::optional<std::uint64_t> sequence{};
};

// For a destructor: whether an interruption is unwinding the stack, or the interpreter is ending.
inline bool is_being_stopped() noexcept {
  PyObject* const in_flight = PyErr_Occurred();
  return in_flight != nullptr ? is_interruption(in_flight) : PyEval_GetFrame() == nullptr;
}

struct Receiving : Held<Message> {
  Receiving(nb::handle from, Message message)
      : Held{nb::borrow(from), std::move(message)},
        sequence(view->sequence()),
        missed(view->missed()),
        deliveries(view->deliveries()) {}

  ~Receiving() { end(view && (awaits_exit || is_being_stopped())); }

  void end(bool is_interrupted) noexcept {
    if (!view) return;
    if (is_interrupted) view->requeue();
    is_consumed = is_consumed || !is_interrupted;
    view.reset();
  }

  std::uint64_t sequence;
  std::uint64_t missed;
  std::uint32_t deliveries;
  bool awaits_exit = false;  // It is for `async with`, which may never get it.
  bool is_consumed = false;  // If a loop has done that, `view` stays.
};

// A NumPy array over the first field.
nb::object array_of_field(const SlotView& view, std::span<const std::int64_t> shape,
                          nb::handle dtype);

nb::class_<Receiving> bind_slots(nb::module_& module);
void bind_free_form(nb::class_<Ring>& ring, nb::class_<Receiving>& message);

}  // namespace tensord::python
