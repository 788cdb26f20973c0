#include "server/values/fields.h"

#include <unordered_map>

#include "ops/transfer.h"
#include "server/catalog/entry_checks.h"
#include "server/values/data_call.h"

namespace tensord::server {
namespace {

constexpr std::uint64_t kResponseBytes = 2 << 20;
// The one that is being gathered, and the last as a message and as its bytes.
constexpr std::uint64_t kResponsesInMemory = 3;
constexpr std::uint64_t kLongestNumber = 10;  // On the wire.

}  // namespace

Layout FieldValues::checked_layout(DType own) const {
  Layout layout = contiguous_layout(shape, dtype.value_or(own));
  check_data(layout, bytes());
  return layout;
}

void for_each_field(std::span<const std::string_view> keys, std::span<const FieldValues> given,
                    const std::function<void(std::size_t, const FieldValues&)>& visit) {
  std::unordered_map<std::string_view, std::size_t> missing;
  for (const std::string_view key : keys) missing.emplace(key, missing.size());
  for (const FieldValues& field : given) {
    const auto found = missing.extract(field.key);
    if (!found && std::ranges::find(keys, field.key) == keys.end())
      fail_invalid("it has no field ", quote(field.key), "; its first is ", quote(keys[0]));
    if (!found) fail_invalid("field ", quote(field.key), " is given twice");
    with_context([&] { return "field " + quote(field.key); },
                 [&] { visit(found.mapped(), field); });
  }
  for (const std::string_view key : keys) {
    if (missing.contains(key)) fail_invalid("field ", quote(key), " is missing");
  }
}

BindingPtr open_as(const CallContext& call, const std::string& name, EntryKind kind) {
  check_name(name);
  BindingPtr binding = call.store.registry().open(name);
  if (binding->record.kind != kind) {
    fail_invalid("it is ", describe(binding->record), ", not a ",
                 kind == EntryKind::kTable ? "table" : "channel");
  }
  call.running.keep_revision(binding->record.revision);
  return binding;
}

void FieldStream::begin(std::string key, DType dtype, Shape shape) {
  const std::uint64_t description = key.size() + kLongestNumber * (2 + shape.size());
  if (room_for(description) == 0) hand_over();
  bytes_ += description;
  field_left_ = static_cast<std::uint64_t>(numel(shape)) * element_size(dtype);
  parts_.push_back({std::move(key), dtype, std::move(shape)});
}

void FieldStream::add(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::uint64_t size = take_room(bytes.size());
    std::string& data = parts_.back().data;
    if (data.empty()) data.reserve(std::min(field_left_, size + std::max(limit_, bytes_) - bytes_));
    data.append(reinterpret_cast<const char*>(bytes.data()), size);
    field_left_ -= size;
    bytes = bytes.subspan(size);
  }
}

void FieldStream::add(const ops::View& view) {
  ops::for_each_chunk(
      view, element_size(view.dtype),
      [&](const ops::View& chunk, Dims /*start*/) { add(ops::HostBytes(chunk).get()); },
      kResponseBytes);
}

void FieldStream::add_length(std::int64_t length) {
  take_room(kLongestNumber);
  parts_.back().lengths.push_back(length);
}

void FieldStream::finish() {
  await_send();
  bytes_ = 0;
  send_(std::exchange(parts_, {}), false);
  call_.running.release_buffer(std::exchange(held_, 0));
  limit_ = kSmallMessageBytes;
}

// How much of that the response can still take. It never waits for memory, since the calls that
// have it may be senders who wait for this receiver.
std::uint64_t FieldStream::room_for(std::uint64_t wanted) {
  if (bytes_ + wanted > limit_ && limit_ < kResponseBytes) {
    const std::uint64_t limit =
        std::min(bytes_ + std::max(wanted, field_left_) + limit_, kResponseBytes);
    if (call_.running.try_hold_buffer(kResponsesInMemory * limit - held_)) {
      limit_ = limit;
      held_ = kResponsesInMemory * limit;
    }
  }
  return std::min(wanted, limit_ - std::min(bytes_, limit_));
}

// Up to that many bytes in the last part, which is a new one if the response was full.
std::uint64_t FieldStream::take_room(std::uint64_t wanted) {
  if (room_for(wanted) == 0) {
    FieldValues next{parts_.back().key, parts_.back().dtype, parts_.back().shape};
    hand_over();
    parts_.push_back(std::move(next));
  }
  const std::uint64_t size = std::min(wanted, limit_ - bytes_);
  bytes_ += size;
  return size;
}

void FieldStream::hand_over() {
  await_send();
  bytes_ = 0;
  sending_ = std::async(std::launch::async, std::cref(send_), std::exchange(parts_, {}), true);
}

void FieldStream::await_send() {
  if (!sending_.valid()) return;
  while (sending_.wait_for(kInterruptInterval) != std::future_status::ready) {
    if (call_.cancelled()) throw Interrupted();
  }
  sending_.get();
}

}  // namespace tensord::server
