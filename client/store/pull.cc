// Copying a name from another daemon.
#include <climits>
#include <thread>
#include <unordered_map>

#include "client/access.h"
#include "client/rpc/remote_daemon.h"
#include "client/store/draft.h"
#include "client/store/pull_check.h"
#include "core/names.h"
#include "ops/transfer.h"
#include "os/crash_point.h"
#include "proto/checksum.h"
#include "proto/convert.h"

namespace tensord {
namespace {

using namespace std::chrono_literals;

// For the source to get its read locks. A follower then simply asks again.
constexpr auto kFirstMessageTime = 60s;

// We read nothing while we allocate, and after longer than this the source or a proxy may give up.
constexpr auto kSlowAllocation = 2s;

// The bytes of an ExportResponse that has only data, without the copy that parsing would make.
std::optional<std::string_view> data_in(std::string_view message) {
  if (message.empty()) return std::nullopt;
  try {
    const lite::Field field = lite::take_field(message);
    const bool is_data = field.tag == lite::tag(v1::ExportResponse::kDataFieldNumber, lite::kBytes);
    return is_data && message.empty() ? std::optional(field.bytes) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // It is malformed, which parsing will report.
  }
}

template <typename... Parts>
[[noreturn]] void fail_corrupt(const Parts&... parts) {
  fail(ErrorCode::kUnavailable, "the copy was corrupted on its way: ", parts...);
}

// One export, on its way into memory that has no name yet.
class Arrival {
 public:
  Arrival(std::shared_ptr<internal::StoreImpl> store, std::string_view name,
          const PullOptions& options)
      : store_(std::move(store)), name_(name), options_(options) {}

  void take(std::string_view message) {
    if (const auto data = data_in(message)) return fill(*data);
    v1::ExportResponse response;
    if (!response.ParseFromString(message)) fail_corrupt("a message is unreadable");
    if (response.has_manifest()) extend_manifest(response.manifest());
    if (response.has_data()) fill(response.data());
    if (response.has_checksum()) expected_ = response.checksum();
  }

  std::uint64_t commit() {
    if (!draft_ || done_ != total_) fail_corrupt("it has ", done_, " of ", total_, " bytes");
    if (expected_ != checksum_.value()) fail_corrupt("its checksum is wrong");
    return draft_->commit();
  }

  const v1::Stamp& stamp() const noexcept { return stamp_; }
  bool was_slow_to_allocate() const noexcept { return was_slow_to_allocate_; }

 private:
  // It comes in parts, or whole from a daemon that does not know split_manifest.
  void extend_manifest(const std::string& part) {
    constexpr std::size_t kLargestMessage = INT_MAX;  // That Protobuf can parse.
    if (draft_ || part.size() > kLargestMessage - manifest_.size())
      fail_corrupt("its manifest is unreadable");
    checksum_.add(part);
    manifest_ += part;
  }

  std::pair<EntryKind, Contents> parse_manifest() {
    v1::Manifest manifest;
    if (manifest_.empty() || !manifest.ParseFromString(std::exchange(manifest_, {})))
      fail_corrupt("its manifest is unreadable");
    if (manifest.kind() != v1::KIND_TENSOR && manifest.kind() != v1::KIND_BUNDLE)
      fail(ErrorCode::kUnsupported, "it is of a kind that this library does not know; upgrade it");
    stamp_ = manifest.stamp();
    return {static_cast<EntryKind>(manifest.kind()), proto::decode(manifest.contents())};
  }

  void allocate() {
    auto [kind, theirs] = parse_manifest();
    check_placement(theirs, shm::kMaxLocks, kMaxBytes);
    std::unordered_map<std::uint32_t, std::size_t> positions;  // By their lock index.
    for (const Storage& storage : distinct_storages(theirs)) {
      positions[storage.lock_index] = sizes_.size();
      total_ += sizes_.emplace_back(storage.byte_size);
    }
    internal::Outline outline{kind, sizes_, {}, std::move(theirs.metadata)};
    for (const auto& [key, storage, layout] : theirs.members) {
      outline.members.push_back({key,
                                 positions.at(storage.lock_index),
                                 {layout.dtype, layout.shape, layout.strides, layout.offset}});
    }
    draft_.emplace(store_, name_, std::move(outline),
                   internal::Place{options_.device, options_.cuda_sharing},
                   internal::Initial::kAnything);
  }

  // Every export has data, if only an empty piece, and that is what ends the manifest.
  void fill(std::string_view data) {
    if (!draft_) {
      const Deadline in_good_time(kSlowAllocation);
      allocate();
      was_slow_to_allocate_ = in_good_time.expired();
    }
    if (data.size() > total_ - done_) fail_corrupt("it has more than ", total_, " bytes");
    checksum_.add(data);
    done_ += data.size();
    for (auto rest = std::as_bytes(std::span(data)); !rest.empty();) {
      const std::size_t size = std::min(rest.size(), sizes_.at(current_) - filled_);
      const Layout bytes{DType::kUInt8,
                         {static_cast<std::int64_t>(size)},
                         {1},
                         static_cast<std::int64_t>(filled_)};
      const ops::View into = draft_.value().storage_view(current_, bytes);
      ops::copy_bytes(into.data, into.accelerator, rest.first(size));
      rest = rest.subspan(size);
      filled_ += size;
      if (filled_ < sizes_[current_]) break;
      ++current_;
      filled_ = 0;
    }
    crash_point("a client has pulled a piece");
    if (options_.on_progress) options_.on_progress(done_, total_);
  }

  std::shared_ptr<internal::StoreImpl> store_;
  std::string_view name_;
  const PullOptions& options_;
  std::string manifest_;
  v1::Stamp stamp_;
  std::optional<internal::Draft> draft_;
  bool was_slow_to_allocate_ = false;
  std::vector<std::uint64_t> sizes_;  // Of its storages.
  std::uint64_t total_ = 0;
  std::uint64_t done_ = 0;
  std::size_t current_ = 0;   // The storage that is being filled,
  std::uint64_t filled_ = 0;  // and how far.
  proto::Checksum checksum_;
  std::optional<std::uint64_t> expected_;
};

// Whether trying again can help, without anyone changing how we are called.
bool may_pass(ErrorCode code) {
  return code != ErrorCode::kPermissionDenied && code != ErrorCode::kInvalidArgument &&
         code != ErrorCode::kUnsupported && code != ErrorCode::kAlreadyExists;
}

class Puller {
 public:
  Puller(std::shared_ptr<internal::StoreImpl> store, std::string_view name, std::string_view from,
         const PullOptions& options)
      : store_(std::move(store)), source_(from, options), options_(options) {
    check_name(name);
    request_.set_name(std::string(name));
    request_.set_split_manifest(true);
  }

  // From now on a pull waits for the name, and for a state that it has not copied.
  void await_changes() { request_.mutable_unless(); }

  // The new version here, or nothing if the source had none to send in time.
  std::optional<std::uint64_t> pull() {
    // Its memory is freed just before the next attempt allocates, which then gets it at once.
    std::unique_ptr<Arrival> given_up;
    for (int attempt = 0;; ++attempt) {
      auto arrival = std::make_unique<Arrival>(store_, request_.name(), options_);
      const auto take = [&](std::string_view message) {
        given_up.reset();
        arrival->take(message);
      };
      try {
        if (!source_.stream("Export", request_.SerializeAsString(), kFirstMessageTime, take))
          return std::nullopt;
      } catch (const Error& error) {
        if (attempt == 2 || !arrival->was_slow_to_allocate() || !may_pass(error.code()) ||
            is_interrupted())
          throw;
        given_up = std::move(arrival);
        continue;
      }
      const std::uint64_t version = arrival->commit();
      if (request_.has_unless()) *request_.mutable_unless() = arrival->stamp();
      return version;
    }
  }

 private:
  std::shared_ptr<internal::StoreImpl> store_;
  client::RemoteDaemon source_;
  const PullOptions& options_;
  v1::ExportRequest request_;
};

std::string context_of(std::string_view name, std::string_view from) {
  return str_cat("pull ", quote(name), " from ", quote(from));
}

}  // namespace

void internal::check_pull(const Store& store, std::string_view name, std::string_view from,
                          const PullOptions& options) {
  with_context(context_of(name, from),
               [&] { const Puller unused(Access::shared_impl(store), name, from, options); });
}

std::uint64_t Store::pull(std::string_view name, std::string_view from,
                          const PullOptions& options) const {
  return with_context(context_of(name, from), [&] {
    const std::optional<std::uint64_t> version = Puller(impl_, name, from, options).pull();
    if (!version)
      fail(ErrorCode::kTimeout, "nothing came in ", format_duration(kFirstMessageTime),
           "; a writer there may hold its lock");
    return *version;
  });
}

void Store::follow(std::string_view name, std::string_view from,
                   const std::function<bool(std::uint64_t)>& on_version,
                   const PullOptions& options) const {
  const std::string context = context_of(name, from);
  Puller puller = with_context(context, [&] { return Puller(impl_, name, from, options); });
  puller.await_changes();
  std::string warned;
  for (std::chrono::milliseconds pause{}; !is_interrupted();) {
    std::optional<std::uint64_t> version;
    try {
      version = with_context(context, [&] { return puller.pull(); });
    } catch (const Error& error) {
      if (!may_pass(error.code()) || is_interrupted()) throw;
      if (std::exchange(warned, error.what()) != error.what() && options.on_warning)
        options.on_warning(warned);
      pause = std::min<std::chrono::milliseconds>(2 * pause + 50ms, 5s);
      for (const Deadline until(pause); !until.should_give_up();)
        std::this_thread::sleep_for(until.remaining(kInterruptInterval));
      continue;
    }
    pause = {};
    warned.clear();
    if (version && !on_version(*version)) return;
  }
  fail(ErrorCode::kTimeout, context, ": it was interrupted");
}

}  // namespace tensord
