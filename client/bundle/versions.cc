// The calls on a bundle's earlier versions, and on its copy on disk.
#include "client/store/store_impl.h"
#include "core/names.h"
#include "os/random.h"
#include "tensord/v1/tensord.pb.h"

namespace tensord {

using internal::operation;

std::vector<std::uint64_t> Store::versions(std::string_view name) const {
  return operation("versions", name, [&] {
    check_name(name);
    v1::VersionsRequest request;
    request.set_name(std::string(name));
    v1::VersionsResponse response;
    impl_->link().call("Versions", request, response);
    return std::vector<std::uint64_t>(response.versions().begin(), response.versions().end());
  });
}

std::uint64_t Store::rollback(std::string_view name, std::optional<std::uint64_t> version) const {
  return operation("rollback", name, [&] {
    check_name(name);
    v1::RollbackRequest request;
    request.set_name(std::string(name));
    if (version) request.set_version(*version);
    request.set_request_id(random_u64());
    v1::RollbackResponse response;
    impl_->link().call("Rollback", request, response);
    return response.version();
  });
}

std::uint64_t Store::flush(std::string_view name, Timeout timeout) const {
  return operation("flush", name, [&] {
    check_name(name);
    const Deadline deadline(timeout);
    v1::FlushRequest request;
    request.set_name(std::string(name));
    const auto set_wait = [&] {
      if (!deadline.is_never())
        request.set_wait_micros(static_cast<std::uint64_t>(deadline.remaining().count()) / 1000);
    };
    v1::FlushResponse response;
    impl_->link().call("Flush", request, response,
                       {.allowance = timeout, .before_attempt = std::cref(set_wait)});
    return response.version();
  });
}

}  // namespace tensord
