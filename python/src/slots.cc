#include "python/src/slots.h"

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
  if (!view.rows()) return array_of_field(view, whole, ring.dtype);
  Shape shape = whole;
  shape[0] = *view.rows();
  return array_of_field(view, shape, ring.dtype);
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

}  // namespace

nb::object array_of_field(const SlotView& view, std::span<const std::int64_t> shape, Handle dtype) {
  std::shared_ptr<std::byte> memory = internal::ChannelAccess::field_memory(view, 0);
  const std::byte* const data = memory.get();
  return view_array(data, shape, dtype, owner_of(std::move(memory)), !view.readonly());
}

nb::class_<Receiving> bind_slots(nb::module_& module) {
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
      "With one field it stands for that tensor; otherwise index it by key, or call state()\n"
      "if it is free-form. Its views keep their values for as long as they are referenced.\n"
      "Changes to them are private, and a subscriber's are read-only.");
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
      .def_prop_ro(
          "redelivered", [](const Receiving& self) { return self.deliveries > 1; },
          "Whether an earlier receiver died with it, or gave it back.")
      .def_ro("deliveries", &Receiving::deliveries, "How many receivers have had it, from 1.")
      .def_ro("missed", &Receiving::missed,
              "For a subscriber: how many messages were dropped between its last one and this.");
  return message;
}

}  // namespace tensord::python
