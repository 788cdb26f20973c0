// The calls that receive values.
#include "core/dtypes.h"
#include "core/fail.h"
#include "core/names.h"
#include "ops/transfer.h"
#include "proto/convert.h"
#include "server/rpc/handlers.h"
#include "server/values/data_call.h"

namespace tensord::server {
namespace {

// The `data` of a stream's requests, as one run of bytes.
template <typename Request>
class Payload {
 public:
  explicit Payload(const Receive<Request>& receive) : receive_(receive) {
    if (!receive(first_)) fail_invalid("the stream has no request");
    data_.swap(*first_.mutable_data());
  }

  // Without its data.
  const Request& first() const noexcept { return first_; }

  // Passes on the next `size` bytes, of `total`, in pieces with their offsets.
  template <typename Consume>
  void take(std::uint64_t size, std::uint64_t total, const Consume& consume) {
    for (std::uint64_t done = 0; done < size;) {
      if (!has_more()) fail_invalid("the data has ", taken_, " bytes but must have ", total);
      const auto rest = std::as_bytes(std::span(data_)).subspan(position_);
      const auto piece = rest.first(std::min(rest.size(), size - done));
      consume(piece, done);
      done += piece.size();
      position_ += piece.size();
      taken_ += piece.size();
    }
  }

  void expect_end() {
    if (has_more()) fail_invalid("the data has more than the ", taken_, " bytes that it must have");
  }

 private:
  bool has_more() {
    for (Request next; position_ == data_.size(); position_ = 0) {
      if (!receive_(next)) return false;
      data_ = std::exchange(*next.mutable_data(), {});
      if (next.ByteSizeLong() != 0)
        fail_invalid("only the first request of the stream may have more than data");
    }
    return true;
  }

  const Receive<Request>& receive_;
  Request first_;
  std::string data_;
  std::size_t position_ = 0;
  std::uint64_t taken_ = 0;
};

}  // namespace

void handle(const CallContext& call, const Receive<v1::WriteRequest>& receive,
            v1::WriteResponse& response) {
  Payload payload(receive);
  const v1::WriteRequest& request = payload.first();
  DataCall data(call);
  Target target = data.attachments.tensor(request.name());
  target.layout = proto::sliced(target.layout, request.slice());
  const Layout layout =
      contiguous_layout(target.layout.shape, request.dtype() == v1::D_TYPE_UNSPECIFIED
                                                 ? target.layout.dtype
                                                 : dtype_from_number(request.dtype()));
  const std::span<std::byte> collected =
      with_context("the daemon collects a write before it applies it, so write in slices",
                   [&] { return data.attachments.buffer(nbytes(layout)); });
  with_context([&] { return str_cat(target.lock->label(), ", ", layout.dtype, " ", layout.shape); },
               [&] {
                 payload.take(collected.size(), collected.size(),
                              [&](std::span<const std::byte> piece, std::uint64_t offset) {
                                check_values(layout.dtype, piece);
                                std::copy(piece.begin(), piece.end(),
                                          collected.subspan(offset).begin());
                              });
                 payload.expect_end();
               });

  const auto running = call.stop.admit_call();
  const bool repairs = covers(target.layout, target.storage);
  data.lock({{target.lock.get(), shm::Mode::kWrite, repairs}}, request.lock_token());
  response.set_version(
      data.change(target, repairs, if_version(request), [&](const ops::Destination& out) {
        ops::copy(out, ops::view_of(collected.data(), layout));
      }));
}

void handle(const CallContext& call, const Receive<v1::PublishRequest>& receive,
            v1::PublishResponse& response) {
  Payload payload(receive);
  const v1::PublishRequest& request = payload.first();
  check_name(request.name());
  Contents contents{{}, {request.metadata().begin(), request.metadata().end()}};
  for (const v1::Member& member : request.members())
    contents.members.push_back(proto::decode_spec(member));
  check_keys(contents);
  const MemorySpace space =
      call.store.gpus().resolve(request.device(), proto::decode(request.cuda_sharing()));
  Binding staged = stage(call.store.allocator(),
                         {EntryKind::kBundle, std::move(contents), space, Filling::any()});

  DataCall data(call);
  const std::uint64_t total = staged.bytes;
  for (const Member& member : staged.record.contents.members) {
    const Target target = data.attachments.attach(staged.lease, member);
    payload.take(member.storage.byte_size, total,
                 [&](std::span<const std::byte> piece, std::uint64_t offset) {
                   check_values(member.layout.dtype, piece);
                   ops::copy_bytes(target.data + offset, target.gpu, piece);
                 });
  }
  payload.expect_end();
  data.attachments.check_intact();

  const auto running = call.stop.admit_call();
  response.set_version(
      call.store.registry().commit(request.name(), [&] { return std::move(staged); },
                                   {true, if_version(request), request.request_id()}));
}

}  // namespace tensord::server
