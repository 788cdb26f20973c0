// The fields of a table's rows and of a channel's messages, on their way from and to a client.
#pragma once

#include <future>

#include "ops/view.h"
#include "server/values/call.h"

namespace tensord::server {

struct FieldValues {
  std::span<const std::byte> bytes() const noexcept { return std::as_bytes(std::span(data)); }

  // Takes `own` if it has no dtype. Refuses data that is not exactly the shape's elements.
  Layout checked_layout(DType own) const;

  std::string key;
  std::optional<DType> dtype;
  Shape shape;
  std::string data{};
  std::vector<std::int64_t> lengths{};  // Of each row, in items, for a field that is not fixed.
};

// Calls `visit` with each field's position among the keys, and says in an error which field it is
// about. Refuses fields unless there is exactly one for each key.
void for_each_field(std::span<const std::string_view> keys, std::span<const FieldValues> given,
                    const std::function<void(std::size_t, const FieldValues&)>& visit);

// Throws NotFound, or InvalidArgument if the name stands for another kind of thing.
BindingPtr open_as(const CallContext& call, const std::string& name, EntryKind kind);

// Cuts fields into responses. All but the last leave on another thread, and the destructor waits
// for that. A client can block a send for as long as it likes, so make the stream before whatever
// keeps the values, which a call that is cut off then lets go of first.
class FieldStream {
 public:
  using Send = std::function<void(std::vector<FieldValues> parts, bool has_more)>;

  FieldStream(const CallContext& call, Send send) : call_(call), send_(std::move(send)) {}

  // The next field, which has at least one part.
  void begin(std::string key, DType dtype, Shape shape);

  void add(std::span<const std::byte> bytes);
  void add(const ops::View& view);  // In row-major order.
  void add_length(std::int64_t length);

  // Sends the last response. The stream can then be used again.
  void finish();

 private:
  std::uint64_t room_for(std::uint64_t wanted);
  std::uint64_t take_room(std::uint64_t wanted);
  void hand_over();
  void await_send();

  const CallContext& call_;
  const Send send_;
  std::vector<FieldValues> parts_;
  std::uint64_t bytes_ = 0;                   // About, of the parts.
  std::uint64_t field_left_ = 0;              // Of the last part's field.
  std::uint64_t limit_ = kSmallMessageBytes;  // For bytes_.
  std::uint64_t held_ = 0;                    // Of the daemon's buffers.
  std::future<void> sending_;
};

}  // namespace tensord::server
