// The daemon's store under many threads and without gRPC, where ThreadSanitizer can judge it.
#include <filesystem>
#include <random>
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

// Each bundle's bytes are one number, which its metadata has too.
TEST(StoreThreads, BundlesMoveBetweenMemoryAndDiskAndStayWhole) {
  constexpr std::int64_t kBytes = 2 << 20;
  const test::TemporaryFolder folder;
  const Instance instance(folder / "socket", std::nullopt);
  {
    ServerState store(instance, 8 * kBytes, {}, {}, {folder / "data"});
    Registry& registry = store.registry();
    const Cancelled never = [] { return false; };
    const auto publish = [&](const std::string& name, int value, bool persist) {
      Blueprint blueprint =
          tensor_blueprint(contiguous_layout({kBytes}, DType::kUInt8), value, {}, false);
      blueprint.kind = EntryKind::kBundle;
      blueprint.contents.metadata["value"] = std::to_string(value);
      registry.commit(name, [&] { return stage(store.allocator(), blueprint); },
                      {.overwrite = true, .retention = {2, persist, true}});
    };
    std::atomic<int> checked = 0;
    const auto check = [&](const BindingPtr& binding) {
      std::uint8_t last = 0;
      read_at(store.files().open_existing(binding->record.segment).get(), writable_bytes_of(last),
              binding->lease.record().header.data_offset + kBytes - 1);
      EXPECT_EQ(std::to_string(last), binding->record.contents.metadata.at("value"));
      ++checked;
    };
    const auto work = [&](unsigned seed) {
      std::minstd_rand random(seed);
      for (int round = 0; round < 100; ++round) {
        const std::string name = std::to_string(random() % 6);
        try {
          switch (random() % 10) {
            case 0: registry.remove(name, std::nullopt, 0); break;
            case 1: registry.rollback(name, std::nullopt, 0); break;
            case 2: registry.flush(name, kForever, never); break;
            case 3:
            case 4:
            case 5: check(registry.open(name)); break;
            default: publish(name, round, random() % 8 != 0);
          }
        } catch (const Error& error) {
          EXPECT_NE(error.code(), ErrorCode::kUnavailable) << error.what();
        }
      }
    };
    {
      std::vector<std::jthread> threads;
      for (const unsigned seed : {1, 2, 3}) threads.emplace_back(work, seed);
    }
    EXPECT_GT(checked, 0);
    EXPECT_GT(registry.counts().evictions, 0);
    for (const auto& [name, listed] : registry.list_with_stored("", "", 10))
      registry.remove(name, std::nullopt, 0);
    EXPECT_TRUE(test::eventually([&] { return store.usage().used_bytes == 0; }));
    EXPECT_EQ(registry.counts().bundles, 0);
    EXPECT_TRUE(std::filesystem::is_empty(folder / "data"));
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
