// What is behind tensord.Channel, and the slots that it hands out.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "python/src/argument.h"

namespace tensord::python {
namespace {

using Handle = nb::handle;

// A channel, and an array over each of its slots that has been asked for one. Making an array takes
// longer than a round trip.
struct Ring {
  explicit Ring(const Channel& opened) : channel(opened), arrays(opened.slots()) {}

  Channel channel;
  std::vector<nb::object> arrays;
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

  nb::object ring;
  std::optional<View> view;
};

struct Sending : Held<Slot> {
  std::optional<std::uint64_t> sequence{};
};

struct Receiving : Held<Message> {
  std::uint64_t sequence = 0;
  bool redelivered = false;
};

Sending send(nb::pointer_and_handle<Ring> ring, Handle timeout, Handle rows) {
  SendOptions options{to_timeout(timeout)};
  if (!rows.is_none()) options.rows = to_integer(rows, "rows");
  return {{nb::borrow(ring.h), call(Work::kShort, [&] { return ring.p->channel.send(options); })}};
}

Receiving receive(nb::pointer_and_handle<Ring> ring, Handle timeout) {
  Message message = call(
      Work::kShort, [&, limit = to_timeout(timeout)] { return ring.p->channel.receive(limit); });
  const std::uint64_t sequence = message.sequence();
  const bool redelivered = message.redelivered();
  return {{nb::borrow(ring.h), std::move(message)}, sequence, redelivered};
}

std::uint64_t commit(Sending& self) {
  self.get();
  self.sequence = self.view->commit();
  self.view.reset();
  return *self.sequence;
}

// The copy may give up the GIL, and another thread must not commit the slot meanwhile.
void copy_exactly(Sending& self, std::optional<std::string> key, Handle value) {
  const Tensor field = key ? self.get()[*key] : self.get().tensor();
  const Argument source(package_attribute("tensord._arrays", "describe_message")(
      value, to_string(field.dtype()).data()));
  self.get();
  std::optional<Slot> slot = std::exchange(self.view, std::nullopt);
  const auto restore = [&](Sending* owner) { owner->view = std::move(slot); };
  const std::unique_ptr<Sending, decltype(restore)> restorer(&self, restore);
  call(work_on(field), [&] { key ? slot->copy_(*key, source.get()) : slot->copy_(source.get()); });
}

template <typename Self>
nb::object array_of(const Self& self) {
  const SlotView& view = self.get();
  const std::optional<std::int64_t> rows = view.rows();
  if (rows) return nb::cast(view.tensor()).attr("numpy")();
  nb::object& whole = nb::inst_ptr<Ring>(self.ring)->arrays[view.index()];
  if (!whole.is_valid()) whole = nb::cast(view.tensor()).attr("numpy")();
  return whole[nb::ellipsis()];  // An array of its own, since its shape and flags can be set.
}

template <typename Self>
void bind_view(nb::class_<Self>& type) {
  type.def("__enter__",
           [](nb::pointer_and_handle<Self> self) { return self.p->get(), nb::borrow(self.h); })
      .def_prop_ro(
          "tensor", [](const Self& self) { return self.get().tensor(); },
          "The field of a channel that has only one.")
      .def_prop_ro(
          "rows", [](const Self& self) { return self.get().rows(); }, "As given to send().")
      .def("numpy", array_of<Self>, "tensor.numpy()")
      .def(
          "_field",
          [](const Self& self, Handle key) { return self.get()[to_text(key, "the key")]; },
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
      "A message in the making, from Channel.send(). At first it holds what an earlier one "
      "left.\n\n"
      "Leaving its `with` block sends it, unless an exception is what leaves it. With one field "
      "it\n"
      "stands for that tensor; otherwise index it by key. Its views are valid only in the block.");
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
      "A message from Channel.receive(). Leaving its `with` block consumes it.\n\n"
      "With one field it stands for that tensor; otherwise index it by key. Its views are valid\n"
      "only in the block.");
  bind_view(message);
  message
      .def(
          "__exit__",
          [](Receiving& self, Handle /*kind*/, Handle /*error*/, Handle /*trace*/) {
            self.view.reset();
          },
          value, value, value)
      .def(
          "release", [](Receiving& self) { self.view.reset(); }, "Consumes it now.")
      .def_ro("sequence", &Receiving::sequence, "From 0, in the order of the commits.")
      .def_ro("redelivered", &Receiving::redelivered, "Whether an earlier receiver died with it.");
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
