// What is behind tensord.Channel.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "client/channel/channel_access.h"
#include "python/src/slots.h"

namespace tensord::python {
namespace {

using Handle = nb::handle;

const PyFrameObject* running_generator() noexcept {
  PyFrameObject* const frame = PyEval_GetFrame();
  if (frame == nullptr) return nullptr;
  PyCodeObject* const code = PyFrame_GetCode(frame);
  const bool is_generator = (code->co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)) != 0;
  Py_DECREF(code);
  return is_generator ? frame : nullptr;
}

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

}  // namespace

void bind_channels(nb::module_& module, nb::class_<Store>& connection) {
  const auto value = nb::arg().none();
  bind_slots(module);
  nb::class_<Messages>(module, "Messages")
      .def("__iter__", [](Handle self) { return nb::borrow(self); })
      .def("__next__", next_message);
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
