// What is behind tensord.Channel.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cmath>

#include "client/channel/channel_access.h"
#include "python/src/slots.h"

namespace tensord::python {
namespace {

using Handle = nb::handle;

using internal::ChannelAccess;

// Where messages come from. They refer to the Ring alone, so none prolongs a subscription.
struct Receiver {
  const Channel& channel() const noexcept { return nb::inst_ptr<Ring>(ring)->channel; }

  // Calls `body` with the subscription, or else the channel.
  template <typename Body>
  auto with_source(const Body& body) const {
    return call(Work::kShort, [&] { return subscription ? body(*subscription) : body(channel()); });
  }

  nb::object ring;
  std::optional<Subscription> subscription{};
};

const PyFrameObject* running_generator() noexcept {
  PyFrameObject* const frame = PyEval_GetFrame();
  if (frame == nullptr) return nullptr;
  PyCodeObject* const code = PyFrame_GetCode(frame);
  const bool is_generator = (code->co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)) != 0;
  Py_DECREF(code);
  return is_generator ? frame : nullptr;
}

// A `for` or `async for` loop over a channel. A generator cannot tell `break` from Ctrl-C in the
// loop's body, since either closes it. This is destroyed while the exception is still in flight.
struct Messages {
  Messages(Receiver from, nb::object waits_at)
      : receiver(std::move(from)), end(std::move(waits_at)) {}
  ~Messages() {
    // A generator in between is closed first, and what ended the outer loop is then hidden.
    const bool is_hidden =
        generator != nullptr && PyErr_Occurred() == nullptr && PyEval_GetFrame() != generator;
    try {
      if (last.is_valid() && !is_hidden && !is_being_stopped()) consume_last();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it goes back instead
    }
    give_back();
  }

  void give_back() noexcept {
    if (last.is_valid()) nb::inst_ptr<Receiving>(last)->end(true);
    last.reset();
  }

  void move_on() {
    if (last.is_valid()) consume_last();
    generator = running_generator();
  }

  // Whoever still has the message, as list(channel) does, can go on reading it.
  void consume_last() {
    Receiving& message = *nb::inst_ptr<Receiving>(last);
    if (message.view && Py_REFCNT(last.ptr()) > 1) {
      ChannelAccess::consume_and_keep(*message.view);
      message.is_consumed = true;
    } else {
      message.end(false);
    }
    last.reset();
  }

  Receiver receiver;
  nb::object end;  // A tensord._channel_tasks.End.
  nb::object last;
  const PyFrameObject* generator = nullptr;  // Where the loop runs, if in one. Only to compare.
};

std::optional<std::int64_t> to_rows(Handle rows) {
  return rows.is_none() ? std::nullopt : std::optional(to_integer(rows, "rows"));
}

Sending send(nb::pointer_and_handle<Ring> ring, Handle timeout, Handle rows) {
  const SendOptions options{to_timeout(timeout), to_rows(rows)};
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

nb::object try_send(nb::pointer_and_handle<Ring> ring, Handle rows) {
  std::optional<Slot> slot =
      call(Work::kShort, [&, count = to_rows(rows)] { return ring.p->channel.try_send(count); });
  return slot ? nb::cast(Sending{{nb::borrow(ring.h), std::move(slot)}}) : nb::none();
}

nb::object receive(const Receiver& self, Handle timeout) {
  return hand_out(self.ring, self.with_source([limit = to_timeout(timeout)](const auto& source) {
    return source.receive(limit);
  }));
}

nb::object try_receive(const Receiver& self) {
  auto message = self.with_source([](const auto& source) { return source.try_receive(); });
  return message ? hand_out(self.ring, std::move(*message)) : nb::none();
}

nb::object poll_for_block(const Receiver& self) {
  nb::object message = try_receive(self);
  if (!message.is_none()) nb::inst_ptr<Receiving>(message)->awaits_exit = true;
  return message;
}

nb::object next_message(Messages& loop) {
  loop.move_on();
  auto message = loop.receiver.with_source([](const auto& source) { return source.next(); });
  if (!message) throw nb::stop_iteration();
  return loop.last = hand_out(loop.receiver.ring, std::move(*message));
}

nb::object next_message_async(nb::pointer_and_handle<Messages> loop) {
  loop.p->move_on();
  return package_attribute("tensord._channel_tasks", "next_message")(loop.p->end, loop.h);
}

nb::object poll_for_loop(Messages& loop) {
  try {
    nb::object message = try_receive(loop.receiver);
    if (!message.is_none()) loop.last = message;
    return message;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kClosed || ChannelAccess::is_purged(loop.receiver.channel()))
      throw;
  }
  PyErr_SetNone(PyExc_StopAsyncIteration);
  throw nb::python_error();
}

Ring open_channel(const Store& store, Handle name, Handle timeout) {
  return Ring(call(Work::kLong, [&, text = to_text(name, "the name"), limit = to_timeout(timeout)] {
    return store.channel(text, limit);
  }));
}

// `layout` is a dict of fields, or a capacity.
Ring create_channel(const Store& store, Handle name, Handle layout, Handle slots, Handle overflow,
                    Handle broadcast) {
  ChannelOptions options;
  if (!broadcast.is_none()) options.broadcast = to_flag(broadcast);
  if (!slots.is_none()) options.slots = to_integer(slots, "slots");
  if (!overflow.is_none()) {
    const std::string policy = to_text(overflow, "overflow");
    if (policy != "block" && policy != "drop_oldest")
      raise("InvalidArgument", R"(overflow must be "block" or "drop_oldest")");
    options.overflow = policy == "block" ? Overflow::kBlock : Overflow::kDropOldest;
  }
  const auto create = [&, text = to_name(name)](const auto& messages) {
    return Ring(call(Work::kLong, [&] { return store.channel(text, messages, options); }));
  };
  if (nb::isinstance<nb::dict>(layout)) return create(to_specs(nb::borrow<nb::dict>(layout)));
  return create(FreeForm(to_size(layout, "the capacity")));
}

void bind_receivers(nb::module_& module) {
  nb::class_<Messages>(module, "Messages")
      .def("__iter__", [](Handle self) { return nb::borrow(self); })
      .def("__aiter__", [](Handle self) { return nb::borrow(self); })
      .def("__next__", next_message)
      .def("__anext__", next_message_async)
      .def("poll", poll_for_loop)
      .def("give_back", &Messages::give_back);
  nb::class_<Receiver>(module, "Receiver")
      .def("receive", receive, nb::arg().none())
      .def("poll", poll_for_block)
      .def("messages",
           [](const Receiver& self, nb::object end) { return new Messages(self, std::move(end)); })
      .def("fileno",
           [](const Receiver& self) {
             return self.with_source([](const auto& source) { return source.fileno(); });
           })
      .def("time_out",
           [](const Receiver& self, Handle waited) {
             ChannelAccess::time_out(self.channel(), false, to_timeout(waited));
           })
      .def("close", [](const Receiver& self) { self.subscription.value().close(); });
}

}  // namespace

void bind_channels(nb::module_& module, nb::class_<Store>& connection) {
  const auto value = nb::arg().none();
  nb::class_<Receiving> message = bind_slots(module);
  bind_receivers(module);
  nb::class_<Ring> ring(module, "Ring");
  bind_free_form(ring, message);
  ring.def_prop_ro("name", [](const Ring& self) { return self.channel.name(); })
      .def_prop_ro("slots", [](const Ring& self) { return self.channel.slots(); })
      .def_prop_ro(
          "drops_oldest",
          [](const Ring& self) { return self.channel.overflow() == Overflow::kDropOldest; })
      .def_prop_ro("broadcast", [](const Ring& self) { return self.channel.broadcast(); })
      .def_prop_ro("capacity", [](const Ring& self) { return self.channel.capacity(); })
      .def_prop_ro("stale", [](const Ring& self) { return self.channel.stale(); })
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
             return nb::make_tuple(s.pending, s.filling, s.held, s.sent, s.dropped, s.closed,
                                   s.senders, s.subscribers);
           })
      .def("send", send, value, value)
      .def("try_send", try_send, value)
      .def("fileno", [](const Ring& self) { return ChannelAccess::senders_fileno(self.channel); })
      .def("time_out",
           [](const Ring& self, Handle waited) {
             ChannelAccess::time_out(self.channel, true, to_timeout(waited));
           })
      .def("receiver",
           [](nb::pointer_and_handle<Ring> self) { return Receiver{nb::borrow(self.h)}; })
      .def("subscribe",
           [](nb::pointer_and_handle<Ring> self) {
             return Receiver{nb::borrow(self.h), self.p->channel.subscribe()};
           })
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
  module.def(
      "seconds",
      [](Handle timeout) {
        const Timeout limit = to_timeout(timeout);
        return limit.is_forever() ? HUGE_VAL
                                  : std::chrono::duration<double>(limit.duration()).count();
      },
      value);
  connection.def("open_channel", open_channel, value, value)
      .def("create_channel", create_channel, value, value, value, value, value)
      .def("claim_channel", [](const Store& self, const nb::bytes& reference) {
        return Ring(call(Work::kLong,
                         [&, bytes = to_bytes(reference)] { return self.claim_channel(bytes); }));
      });
}

}  // namespace tensord::python
