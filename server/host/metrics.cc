#include "server/host/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "core/fail.h"
#include "server/host/log.h"
#include "server/values/lock_survey.h"

namespace tensord::server {
namespace {

namespace pm = prometheus;

constexpr std::array kStatusNames = {
    "OK",        "CANCELLED",      "UNKNOWN",           "INVALID_ARGUMENT",   "DEADLINE_EXCEEDED",
    "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION",
    "ABORTED",   "OUT_OF_RANGE",   "UNIMPLEMENTED",     "INTERNAL",           "UNAVAILABLE",
    "DATA_LOSS", "UNAUTHENTICATED"};

class Families {
 public:
  // A name that ends in "_total" is a counter. Samples of one name must follow each other.
  void add(const std::string& name, const char* help, std::uint64_t value,
           std::vector<pm::ClientMetric::Label> labels = {}) {
    if (all.empty() || all.back().name != name)
      all.push_back({name,
                     help,
                     name.ends_with("_total") ? pm::MetricType::Counter : pm::MetricType::Gauge,
                     {}});
    pm::ClientMetric& sample = all.back().metric.emplace_back();
    sample.label = std::move(labels);
    sample.counter.value = sample.gauge.value = static_cast<double>(value);
  }

  std::vector<pm::MetricFamily> all;
};

Families measure(ServerState& store) {
  const Usage usage = store.usage();
  const Registry::Counts counts = store.registry().counts();
  const LockSurvey survey = survey_locks(store, "", 0);
  const std::vector<GpuUsage> gpus = store.gpus().usage();
  Families out;
  out.add("tensord_build_info", "The release.", 1, {{"version", TENSORD_VERSION}});
  out.add("tensord_memory_limit_bytes", "The budget of host memory.", usage.limit_bytes);
  out.add("tensord_memory_used_bytes", "Every segment that is named or mapped.", usage.used_bytes);
  out.add("tensord_memory_unnamed_bytes", "Of the used: unnamed, staged, or deleted.",
          usage.unnamed_bytes);
  out.add("tensord_memory_deleted_bytes", "Of the unnamed: deleted but still mapped.",
          usage.deleted_bytes);
  out.add("tensord_memory_pinned_bytes", "Of the unnamed: kept by unclaimed references.",
          usage.pinned_bytes);
  out.add("tensord_memory_stranded_bytes", "Of the used: holes in slabs.", usage.stranded_bytes);
  out.add("tensord_memory_earlier_bytes", "Of the used: earlier versions of bundles.",
          usage.earlier_bytes);
  out.add("tensord_memory_pooled_bytes", "Kept for reuse, spares included.", usage.pooled_bytes);
  out.add("tensord_memory_description_bytes",
          "Names, keys and metadata, which count against the limit too.", usage.description_bytes);
  out.add("tensord_memory_daemon_bytes", "The daemon's own resident memory.", usage.daemon_bytes);
  out.add("tensord_memory_catalog_bytes", "The catalog's files.", usage.catalog_bytes);
  out.add("tensord_shm_free_bytes", "Free in /dev/shm.", usage.shm_free_bytes);
  out.add("tensord_shm_others_bytes", "Of /dev/shm: taken by other programs and stores.",
          usage.shm_others_bytes);
  out.add("tensord_evictions_total", "Bundles evicted to make room.", counts.evictions);
  const Disk::Figures disk = store.disk().figures();
  out.add("tensord_disk_bytes", "The bundles' files in the data folder.", disk.bytes);
  out.add("tensord_disk_unwritten", "Bundles with persist whose present version is not on disk.",
          disk.unwritten);
  out.add("tensord_disk_writes_total", "Versions written to disk.", disk.writes);
  out.add("tensord_disk_failures_total", "Writes to disk that failed.", disk.failures);
  out.add("tensord_disk_set_aside_total", "Files that were damaged or in the way.", disk.set_aside);
  for (const GpuUsage& gpu : gpus)
    out.add("tensord_gpu_limit_bytes", "The budget on a GPU.", gpu.limit_bytes,
            {{"gpu", gpu.properties.uuid}});
  for (const GpuUsage& gpu : gpus)
    out.add("tensord_gpu_used_bytes", "Allocated on a GPU.", gpu.used_bytes,
            {{"gpu", gpu.properties.uuid}});
  out.add("tensord_tensors", "Named tensors.", counts.tensors);
  out.add("tensord_bundles", "Bundles.", counts.bundles);
  out.add("tensord_channels", "Named channels.", counts.channels);
  out.add("tensord_tables", "Named tables.", counts.tables);
  out.add("tensord_segments", "Shared-memory objects.", usage.segment_count);
  out.add("tensord_sessions",
          "Living processes that have locked or used a channel, and Lock streams.",
          store.liveness()->count_sessions());
  out.add("tensord_locks_held", "Locks on named tensors and bundles.", survey.lock_count);
  out.add("tensord_torn_tensors", "Named tensors and members that are torn.", survey.torn_count);
  out.add("tensord_recoveries_total", "Locks and channel slots taken back from the dead.",
          store.liveness()->recoveries());
  return out;
}

class StoreCollector final : public pm::Collectable {
 public:
  explicit StoreCollector(ServerState& store) : store_(store) {}

  // The HTTP server is written in C, so nothing may be thrown into it.
  std::vector<pm::MetricFamily> Collect() const override {
    try {
      return measure(store_).all;
    } catch (const std::exception& error) {
      log_line(LogLevel::kWarning, "cannot measure the store: ", error.what());
      return {};
    }
  }

 private:
  ServerState& store_;
};

}  // namespace

struct Metrics::State {
  std::shared_ptr<StoreCollector> store;
  std::shared_ptr<pm::Registry> registry = std::make_shared<pm::Registry>();
  pm::Family<pm::Counter>& calls = pm::BuildCounter()
                                       .Name("tensord_rpcs_total")
                                       .Help("Calls that have ended.")
                                       .Register(*registry);
  pm::Family<pm::Histogram>& durations = pm::BuildHistogram()
                                             .Name("tensord_rpc_duration_seconds")
                                             .Help("Time in the handler, waits included.")
                                             .Register(*registry);
  std::optional<pm::Exposer> exposer{};
};

Metrics::Metrics(ServerState& store, Endpoint endpoint)
    : endpoint_(std::move(endpoint)), state_(new State{std::make_shared<StoreCollector>(store)}) {
  try {
    state_->exposer.emplace(std::vector<std::string>{"listening_ports", endpoint_.to_string(),
                                                     "num_threads", "4", "request_timeout_ms",
                                                     "5000"});
  } catch (const std::exception&) {
    listen_on(endpoint_);  // The server does not say why it failed, but this will.
    fail(ErrorCode::kUnavailable, "cannot serve metrics on ", endpoint_.to_string());
  }
  state_->exposer->RegisterCollectable(state_->store);
  state_->exposer->RegisterCollectable(state_->registry);
  endpoint_.port = static_cast<std::uint16_t>(state_->exposer->GetListeningPorts().at(0));
}

// The HTTP server takes up to 2 s to stop, which would prolong every restart. So it is only cut off
// from the store, which waits for a running scrape, and then left to the process's exit.
Metrics::~Metrics() {
  [[maybe_unused]] static State* volatile abandoned = nullptr;
  state_->exposer->RemoveCollectable(state_->store);
  abandoned = state_.release();
}

void Metrics::observe_call(std::string_view method, int status_code, Clock::duration duration) {
  static const pm::Histogram::BucketBoundaries buckets = {1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01,
                                                          0.03, 0.1,  0.3,  1,    3,    10};
  const std::string name(method);
  state_->calls.Add({{"method", name}, {"code", kStatusNames.at(status_code)}}).Increment();
  state_->durations.Add({{"method", name}}, buckets)
      .Observe(std::chrono::duration<double>(duration).count());
}

}  // namespace tensord::server
