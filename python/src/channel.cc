// What is behind tensord.Channel, and the slots that it hands out.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <numeric>

#include "client/channel/channel_access.h"
#include "python/src/argument.h"
#include "python/src/autograd.h"
#include "python/src/new_array.h"

namespace tensord::python {
namespace {

using Handle = nb::handle;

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
bool is_being_stopped() noexcept {
  PyObject* const in_flight = PyErr_Occurred();
  return in_flight != nullptr ? is_interruption(in_flight) : PyEval_GetFrame() == nullptr;
}

const PyFrameObject* running_generator() noexcept {
  PyFrameObject* const frame = PyEval_GetFrame();
  if (frame == nullptr) return nullptr;
  PyCodeObject* const code = PyFrame_GetCode(frame);
  const bool is_generator = (code->co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)) != 0;
  Py_DECREF(code);
  return is_generator ? frame : nullptr;
}

struct Receiving : Held<Message> {
  Receiving(nb::handle from, Message message)
      : Held{nb::borrow(from), std::move(message)},
        sequence(view->sequence()),
        redelivered(view->redelivered()) {}

  ~Receiving() { end(view && is_being_stopped()); }

  void end(bool is_interrupted) noexcept {
    if (!view) return;
    if (is_interrupted) view->requeue();
    is_consumed = is_consumed || !is_interrupted;
    view.reset();
  }

  std::uint64_t sequence;
  bool redelivered;
  bool is_consumed = false;  // If a loop has done that, `view` stays.
};

// A `for` loop over a channel. A generator cannot tell `break` from Ctrl-C in the loop's body,
// since either closes it. This is destroyed while the exception is still in flight.
struct Messages {
  explicit Messages(nb::object from) : ring(std::move(from)) {}
  ~Messages() {
    // A generator in between is closed first, and what ended the outer loop is then hidden.
    const bool is_hidden =
        generator != nullptr && PyErr_Occurred() == nullptr && PyEval_GetFrame() != generator;
    try {
      if (last.is_valid() && !is_hidden && !is_being_stopped()) consume_last();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it goes back instead
    }
    if (last.is_valid()) nb::inst_ptr<Receiving>(last)->end(true);
  }

  // Whoever still has the message, as list(channel) does, can go on reading it.
  void consume_last() {
    Receiving& message = *nb::inst_ptr<Receiving>(last);
    if (message.view && Py_REFCNT(last.ptr()) > 1) {
      internal::ChannelAccess::consume_and_keep(*message.view);
      message.is_consumed = true;
    } else {
      message.end(false);
    }
    last.reset();
  }

  nb::object ring;
  nb::object last;
  const PyFrameObject* generator = nullptr;  // Where the loop runs, if in one. Only to compare.
};

Sending send(nb::pointer_and_handle<Ring> ring, Handle timeout, Handle rows) {
  SendOptions options{to_timeout(timeout)};
  if (!rows.is_none()) options.rows = to_integer(rows, "rows");
  return {{nb::borrow(ring.h), call(Work::kShort, [&] { return ring.p->channel.send(options); })}};
}

// A signal from the time of the wait raises here, so that no message is consumed unseen.
nb::object hand_out(Handle ring, Message message) {
  if (PyErr_CheckSignals() != 0) {
    message.requeue();
    throw nb::python_error();
  }
  return new_instance<Receiving>(ring, std::move(message));
}

nb::object receive(nb::pointer_and_handle<Ring> ring, Handle timeout) {
  return hand_out(ring.h, call(Work::kShort, [&, limit = to_timeout(timeout)] {
                    return ring.p->channel.receive(limit);
                  }));
}

nb::object next_message(Messages& loop) {
  if (loop.last.is_valid()) loop.consume_last();
  loop.generator = running_generator();
  const Channel& channel = nb::inst_ptr<Ring>(loop.ring)->channel;
  std::optional<Message> message = call(Work::kShort, [&] { return channel.next(); });
  if (!message) throw nb::stop_iteration();
  return loop.last = hand_out(loop.ring, std::move(*message));
}

std::uint64_t commit(Sending& self) {
  self.get();
  self.sequence = self.view->commit();
  self.view.reset();
  return *self.sequence;
}

// The copy may give up the GIL, and another thread must not commit the slot meanwhile.
void copy_exactly(Sending& self, std::optional<std::string> key, Handle value) {
  const MemberSpec& field =
      nb::inst_ptr<Ring>(self.ring)->fields[internal::ChannelAccess::field_index(self.get(), key)];
  const Argument source(package_attribute("tensord._arrays", "describe_message")(
      value, to_string(field.dtype).data()));
  self.get();
  std::optional<Slot> slot = std::exchange(self.view, std::nullopt);
  const auto restore = [&](Sending* owner) { owner->view = std::move(slot); };
  const std::unique_ptr<Sending, decltype(restore)> restorer(&self, restore);
  const std::int64_t count =
      std::reduce(field.shape.begin(), field.shape.end(), std::int64_t{1}, std::multiplies());
  call(work_on(count), [&] { key ? slot->copy_(*key, source.get()) : slot->copy_(source.get()); });
  if (self.has_lent_tensor) tell_autograd(key ? (*slot)[*key] : slot->tensor());
}

template <typename Self>
nb::object array_of(const Self& self) {
  Ring& ring = *nb::inst_ptr<Ring>(self.ring);
  if (!ring.dtype.is_valid())
    ring.dtype = nb::cast(self.get().tensor()).attr("numpy")().attr("dtype");
  const SlotView& view = self.get();
  const Shape& whole = ring.fields[0].shape;
  if (!view.rows())
    return new_array(internal::ChannelAccess::field_memory(view, 0), whole, ring.dtype);
  Shape shape = whole;
  shape[0] = *view.rows();
  return new_array(internal::ChannelAccess::field_memory(view, 0), shape, ring.dtype);
}

template <typename Self>
void bind_view(nb::class_<Self>& type) {
  type.def("__enter__",
           [](nb::pointer_and_handle<Self> self) { return self.p->get(), nb::borrow(self.h); })
      .def_prop_ro(
          "tensor", [](Self& self) { return self.field(std::nullopt); },
          "The field of a channel that has only one.")
      .def_prop_ro(
          "rows", [](const Self& self) { return self.get().rows(); }, "As given to send().")
      .def("numpy", array_of<Self>, "tensor.numpy()")
      .def(
          "_field", [](Self& self, Handle key) { return self.field(to_text(key, "the key")); },
          any("key"));
}

Ring open_channel(const Store& store, Handle name, Handle timeout) {
  return Ring(call(Work::kLong, [&, text = to_text(name, "the name"), limit = to_timeout(timeout)] {
    return store.channel(text, limit);
  }));
}

Ring create_channel(const Store& store, Handle name, const nb::dict& fields, Handle slots,
                    Handle overflow) {
  ChannelOptions options;
  if (!slots.is_none()) options.slots = to_integer(slots, "slots");
  if (!overflow.is_none()) {
    const std::string policy = to_text(overflow, "overflow");
    if (policy != "block" && policy != "drop_oldest")
      raise("InvalidArgument", R"(overflow must be "block" or "drop_oldest")");
    options.overflow = policy == "block" ? Overflow::kBlock : Overflow::kDropOldest;
  }
  return Ring(call(Work::kLong, [&, text = to_name(name), specs = to_specs(fields)] {
    return store.channel(text, specs, options);
  }));
}

void bind_slots(nb::module_& module) {
  const auto value = nb::arg().none();
  nb::class_<Sending> slot(
      module, "Slot", nb::is_final(),
      "A message in the making, from Channel.send(). With one field it stands for that tensor;\n"
      "otherwise index it by key. A field that you never ask for is sent as zeros. Fill all\n"
      "of one that you do ask for.\n\n"
      "Leaving its `with` block sends it, unless an exception is what leaves it. Its views keep\n"
      "their values after that, and no longer change the message.");
  bind_view(slot);
  slot.def(
          "__exit__",
          [](Sending& self, Handle kind, Handle /*error*/, Handle /*trace*/) {
            if (kind.is_none() && self.view) commit(self);
            self.view.reset();
          },
          value, value, value)
      .def("commit", commit, "Sends it now, and returns its sequence number.")
      .def(
          "abandon", [](Sending& self) { self.view.reset(); },
          "Gives the slot back, and sends nothing.")
      .def_ro("sequence", &Sending::sequence,
              "Its sequence number once it has been sent, else None.")
      .def(
          "copy_",
          [](nb::pointer_and_handle<Sending> self, Handle source) {
            copy_exactly(*self.p, std::nullopt, source);
            return nb::borrow(self.h);
          },
          any("src"), "Copies from `src`, which must have the slot's own shape and dtype.")
      .def("_copy_field", copy_exactly, nb::arg(), value);

  nb::class_<Receiving> message(
      module, "Message", nb::is_final(),
      "A message from Channel.receive(). Leaving its `with` block consumes it, unless an\n"
      "interruption such as Ctrl-C is what leaves it: then it goes to the next receiver.\n\n"
      "With one field it stands for that tensor; otherwise index it by key. Its views keep\n"
      "their values for as long as they are referenced, and changes to them are private.");
  bind_view(message);
  message
      .def(
          "__exit__",
          [](Receiving& self, Handle kind, Handle /*error*/, Handle /*trace*/) {
            self.end(is_interruption(kind.ptr()));
          },
          value, value, value)
      .def(
          "release", [](Receiving& self) { self.end(false); }, "Consumes it now.")
      .def(
          "requeue",
          [](Receiving& self) {
            if (self.is_consumed)
              raise("InvalidArgument", "requeue: the message has been consumed already");
            self.end(true);
          },
          "Gives it back as it was sent, for the next receiver.")
      .def_ro("sequence", &Receiving::sequence, "From 0, in the order of the commits.")
      .def_ro("redelivered", &Receiving::redelivered,
              "Whether an earlier receiver died with it, or gave it back.");
  nb::class_<Messages>(module, "Messages")
      .def("__iter__", [](Handle self) { return nb::borrow(self); })
      .def("__next__", next_message);
}

}  // namespace

void bind_channels(nb::module_& module, nb::class_<Store>& connection) {
  const auto value = nb::arg().none();
  bind_slots(module);
  nb::class_<Ring>(module, "Ring")
      .def_prop_ro("name", [](const Ring& self) { return self.channel.name(); })
      .def_prop_ro("slots", [](const Ring& self) { return self.channel.slots(); })
      .def_prop_ro(
          "drops_oldest",
          [](const Ring& self) { return self.channel.overflow() == Overflow::kDropOldest; })
      .def_prop_ro("connection", [](const Ring& self) { return self.channel.store(); })
      .def("fields",
           [](const Ring& self) {
             nb::list fields;
             for (const MemberSpec& field : self.channel.fields())
               fields.append(
                   nb::make_tuple(field.key, to_tuple(field.shape), to_string(field.dtype)));
             return fields;
           })
      .def("status",
           [](const Ring& self) {
             const ChannelStatus s = self.channel.status();
             return nb::make_tuple(s.pending, s.filling, s.held, s.sent, s.dropped, s.closed);
           })
      .def("send", send, value, value)
      .def("receive", receive, value)
      .def("messages",
           [](nb::pointer_and_handle<Ring> self) { return new Messages(nb::borrow(self.h)); })
      .def("pin", [](const Ring& self) { call(Work::kLong, [&] { self.channel.pin_memory(); }); })
      .def("close_send", [](const Ring& self) { self.channel.close_send(); })
      .def(
          "reference",
          [](const Ring& self, Handle lifetime) {
            return from_bytes(call(Work::kLong, [&, limit = to_timeout(lifetime)] {
              return self.channel.make_reference(limit);
            }));
          },
          value);
  connection.def("open_channel", open_channel, value, value)
      .def("create_channel", create_channel, value, nb::arg(), value, value)
      .def("claim_channel", [](const Store& self, const nb::bytes& reference) {
        return Ring(call(Work::kLong,
                         [&, bytes = to_bytes(reference)] { return self.claim_channel(bytes); }));
      });
}

}  // namespace tensord::python
