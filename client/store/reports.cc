// The calls that only describe a store.
#include "client/store/store_impl.h"
#include "core/dtypes.h"
#include "tensord/v1/tensord.pb.h"

namespace tensord::internal {
namespace {

EntryKind listed_kind(const v1::Listing& listing) {
  return static_cast<EntryKind>(v1::Kind_IsValid(listing.kind()) ? listing.kind() : 0);
}

DType listed_dtype(const v1::Listing& listing) {
  if (listing.kind() != v1::KIND_TENSOR) return DType::kFloat32;
  try {
    return dtype_from_number(listing.dtype());
  } catch (const Error&) {
    return {};
  }
}

std::vector<Holder> decode_holders(const lite::Repeated<v1::Holder>& messages) {
  std::vector<Holder> holders;
  for (const v1::Holder& each : messages)
    holders.push_back({each.name(), static_cast<Held>(each.state()), each.byte_size(),
                       each.pin_count(), each.pid(), each.process(), each.has_gone()});
  return holders;
}

}  // namespace

std::vector<Entry> StoreImpl::list(std::string_view prefix, std::uint32_t limit) {
  v1::ListRequest request;
  request.set_prefix(std::string(prefix));
  request.set_page_size(limit);
  std::vector<Entry> entries;
  do {
    v1::ListResponse response;
    link_.call("List", request, response);
    for (const v1::Listing& listing : response.listings()) {
      entries.push_back({listing.name(),
                         listed_kind(listing),
                         listing.byte_size(),
                         listing.member_count(),
                         listed_dtype(listing),
                         {listing.shape().begin(), listing.shape().end()},
                         listing.device(),
                         listing.lost(),
                         listing.atomic(),
                         listing.undo_bytes(),
                         std::max(listing.keep(), 1U),
                         listing.persist(),
                         listing.evictable(),
                         listing.disk_version(),
                         listing.only_on_disk(),
                         listing.row_count()});
    }
    request.set_page_token(response.next_page_token());
  } while (limit == 0 && !request.page_token().empty());
  return entries;
}

Status StoreImpl::status() {
  v1::StatusResponse response;
  link_.call("Status", v1::StatusRequest(), response);
  std::vector<GpuStatus> gpus;
  for (const v1::GpuStatus& gpu : response.gpus())
    gpus.push_back({gpu.uuid(), gpu.name(), gpu.limit_bytes(), gpu.used_bytes()});
  return {response.version(),
          response.pid(),
          response.limit_bytes(),
          response.used_bytes(),
          response.unnamed_bytes(),
          response.stranded_bytes(),
          response.pooled_bytes(),
          response.tensor_count(),
          response.bundle_count(),
          response.channel_count(),
          response.segment_count(),
          std::move(gpus),
          response.deleted_bytes(),
          response.store_id(),
          response.pinned_bytes(),
          response.description_bytes(),
          decode_holders(response.holders()),
          response.daemon_bytes(),
          response.catalog_bytes(),
          response.shm_free_bytes(),
          response.shm_others_bytes(),
          response.earlier_bytes(),
          response.data_dir(),
          response.disk_bytes(),
          response.table_count()};
}

LockReport StoreImpl::locks(std::string_view prefix) {
  v1::ListLocksRequest request;
  request.set_prefix(std::string(prefix));
  v1::ListLocksResponse response;
  link_.call("ListLocks", request, response);
  LockReport report{{}, {response.torn().begin(), response.torn().end()}, response.truncated()};
  for (const v1::HeldLock& lock : response.locks())
    report.held.push_back({lock.name(), lock.key(), lock.storage_count(), lock.write(),
                           lock.holder(), std::chrono::seconds(lock.held_seconds())});
  return report;
}

std::vector<Holder> StoreImpl::holders() {
  v1::ListHoldersResponse response;
  link_.call("ListHolders", v1::ListHoldersRequest(), response);
  return decode_holders(response.holders());
}

}  // namespace tensord::internal
