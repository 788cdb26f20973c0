// The daemon's store under many threads and without gRPC, where ThreadSanitizer can judge it.
#include <thread>

#include "server/catalog/catalog_reader.h"
#include "server/state.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace tensord::server {
namespace {

TEST(StoreThreads, EveryChangeIsSeenOnceAndAllMemoryReturns) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 150;
  const test::TemporaryFolder folder;
  const Instance instance(folder / "socket", std::nullopt);
  {
    ServerState store(instance, 256 << 20, {}, {});
    Registry& registry = store.registry();
    const Cancelled never = [] { return false; };
    const auto work = [&](int thread) {
      const std::string own = std::to_string(thread);
      for (int round = 0; round < kRounds; ++round) {
        const Layout layout = contiguous_layout({round % 8 == 0 ? 1 << 20 : 4}, DType::kFloat32);
        registry.create(
            "shared", tensor_blueprint(contiguous_layout({}, DType::kInt8), 0, {}, true), 0, never);
        const BindingPtr binding =
            registry.create(own, tensor_blueprint(layout, round, {}, false), 0, never);
        const SegmentRecord& segment = binding->lease.record();
        store.pins().add(thread, segment.header.id, segment.ticket, round % 2 * 1000);
        store.handover().open(segment.header.id, segment.ticket, 0);
        registry.remove(own, std::nullopt, 0);

        const auto staged = [&] { return stage(store.allocator(), {EntryKind::kBundle, {}}); };
        const std::uint64_t version = registry.commit("model", staged, {.overwrite = true});
        EXPECT_GE(registry.open("model", version - 1, kForever, never)->record.revision, version);
        registry.list("", "", 10);
        if (round % 16 == 0) store.usage();
        store.pins().remove(thread);
      }
    };
    {
      std::vector<std::jthread> threads;
      threads.reserve(kThreads);
      for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
      for (std::uint64_t seen = 0; seen < 1 + 3 * kThreads * kRounds;) {
        for (const Event& event : registry.events_after(seen, "", never))
          EXPECT_EQ(event.revision, ++seen);
      }
    }
    for (const char* name : {"shared", "model"}) registry.remove(name, std::nullopt, 0);
    EXPECT_EQ(store.usage().used_bytes, 0);
  }
  instance.purge();
}

TEST(Catalog, ForgetsNamesButNeverHowHighTheirVersionsWere) {
  const test::TemporaryFolder folder;
  const auto check = [](Catalog& catalog) {
    EXPECT_EQ(catalog.first_version("7"), 900);
    EXPECT_EQ(catalog.first_version("new"), 900);
    EXPECT_EQ(catalog.first_version("last"), 1000);
  };
  {
    Catalog catalog(folder / "db", {});
    const auto unbind = [&](const std::string& name, std::uint64_t first_version) {
      const Catalog::Rebinding removal{name, 0, nullptr, Unbinding{.first_version = first_version}};
      catalog.change({&removal, 1}, 0);
    };
    for (std::size_t i = 0; i < Catalog::kRememberedNames; ++i)
      unbind(std::to_string(i), i == 7 ? 900 : 5);
    EXPECT_EQ(catalog.first_version("8"), 5);
    EXPECT_EQ(catalog.first_version("new"), 0);
    unbind("last", 1000);
    check(catalog);
  }
  const Snapshot snapshot = read_catalog(folder / "db").snapshot;
  EXPECT_EQ(snapshot.unbindings.size(), 2);
  Catalog reopened(folder / "db", snapshot);
  check(reopened);
}

}  // namespace
}  // namespace tensord::server
