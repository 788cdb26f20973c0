#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

class Bundles : public StoreTest {
 protected:
  std::uint64_t publish(int value, std::optional<std::uint64_t> if_version = std::nullopt) const {
    StagedBundle staged =
        store.stage("model", {{"z", {2}}, {"a:b", {3}, DType::kInt8}}, {.if_version = if_version});
    for (const auto& [key, tensor] : staged.members()) tensor.fill_(value);
    return staged.commit();
  }
};

TEST_F(Bundles, KeepOrderAndMembersAreOrdinaryTensors) {
  publish(1);
  const Bundle bundle = store.bundle("model");
  EXPECT_EQ(bundle.begin()->first, "z");
  EXPECT_TRUE(bundle.size() == 2 && bundle.contains("a:b") && !bundle.contains("a"));
  store.open("model:a:b").add_(1);
  EXPECT_THAT(bundle["a:b"].tolist<int>(), ElementsAre(2, 2, 2));
  EXPECT_EQ(store.bundle("model").version(), bundle.version());
  EXPECT_ERROR(kPermissionDenied, "\"model:z\" was opened read-only", bundle["z"].zero_());
  EXPECT_ERROR(kNotFound, "no member \"q\"", bundle["q"]);
  EXPECT_ERROR(kNotFound, "no member \"q\"", store.open("model:q"));
  EXPECT_ERROR(kInvalidArgument, "model:KEY", store.open("model"));
}

TEST_F(Bundles, AReaderKeepsItsVersionAndVersionsRiseAcrossDeletion) {
  const std::uint64_t first = publish(1);
  const Bundle old = store.bundle("model");
  EXPECT_FALSE(old.stale());
  EXPECT_ERROR(kTimeout, "still at version", store.bundle("model", {.newer_than = first}));
  const std::uint64_t second = publish(2);
  EXPECT_TRUE(old.stale());
  EXPECT_EQ(old["z"][0].item<int>(), 1);
  EXPECT_EQ(store.bundle("model", {.newer_than = first})["z"][0].item<int>(), 2);
  store.remove("model");
  daemon.kill();
  daemon.start();
  EXPECT_GT(second, first);
  EXPECT_GT(publish(3), second);
}

TEST_F(Bundles, ACommitCanBeConditionalAndHappensOnce) {
  const std::uint64_t first = publish(1, 0);
  EXPECT_ERROR(kConflict, "version 0 was expected", publish(2, 0));
  publish(3, first);
  EXPECT_ERROR(kConflict, "expected", publish(4, first));
  EXPECT_EQ(store.open("model:z")[0].item<int>(), 3);
  StagedBundle empty = store.stage("empty", {});
  empty.commit();
  EXPECT_ERROR(kInvalidArgument, "already", empty.commit());
}

TEST_F(Bundles, NeverReplaceATensorAndRefuseBadMembers) {
  store.create("model", {});
  EXPECT_ERROR(kAlreadyExists, "float32 tensor", publish(1));
  EXPECT_ERROR(kInvalidArgument, "not a bundle", store.bundle("model"));
  EXPECT_ERROR(kInvalidArgument, "repeated", store.stage("b", {{"k", {1}}, {"k", {1}}}));
  EXPECT_ERROR(kInvalidArgument, "member \"k\"", store.stage("b", {{"k", {-1}}}));
  EXPECT_ERROR(kInvalidArgument, "overflows",
               store.stage("b", {{"j", {1LL << 58}}, {"k", {1LL << 58}}}));
}

TEST_F(Bundles, TiedMembersShareOneStorageAndLock) {
  const Placement matrix{DType::kInt16, {2, 2}, {2, 1}};
  const Placement column{DType::kInt16, {2}, {2}, 1};
  store.stage_placed("tied", {8}, {{"matrix", 0, matrix}, {"column", 0, column}}).commit();
  store.open("tied:column").fill_(7);
  EXPECT_THAT(store.open("tied:matrix").tolist<int>(), ElementsAre(0, 7, 0, 7));
  EXPECT_EQ(store.open("tied:matrix").version(), 1);
  EXPECT_EQ(store.list().at(0).nbytes, 8);
  EXPECT_ERROR(kInvalidArgument, "outside its storage",
               store.stage_placed("b", {7}, {{"k", 0, matrix}}));
  EXPECT_ERROR(kInvalidArgument, "no storage 1", store.stage_placed("b", {8}, {{"k", 1, matrix}}));
}

TEST_F(Bundles, PublishCopiesAndGetOrPublishBuildsOnce) {
  const Tensor source = arange("source", {2, 2});
  int builds = 0;
  const auto build = [&] {
    ++builds;
    store.publish("model", {{"t", source.t()}, {"row", source[1]}, {"own", std::vector{7}}});
  };
  store.get_or_publish("model", build);
  source.zero_();
  const Bundle bundle = store.get_or_publish("model", build);
  EXPECT_EQ(builds, 1);
  EXPECT_THAT(bundle["t"].tolist<int>(), ElementsAre(0, 2, 1, 3));
  EXPECT_TRUE(bundle["t"].shares_storage(bundle["row"]) && bundle["own"].item<int>() == 7);
  tear(source);
  EXPECT_ERROR(kTorn, "source", build());
}

TEST_F(Bundles, OverlappingViewsStayTiedWhenConverted) {
  const Tensor source = arange(kUnnamed, {8});
  for (const DType dtype : {DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
    store.publish("m", {{"odd", source.slice(0, 3, 8, 2)}, {"front", source.slice(0, 1, 5)}},
                  {.dtype = dtype});
    const Bundle bundle = store.bundle("m", {.readonly = false});
    EXPECT_EQ(bundle["odd"].dtype(), dtype);
    bundle["odd"].neg_();
    EXPECT_THAT(bundle["odd"].tolist<int>(), ElementsAre(-3, -5, -7));
    EXPECT_THAT(bundle["front"].tolist<int>(), ElementsAre(1, 2, -3, 4));
  }
}

TEST_F(Bundles, DenseSourcesKeepTheirStrides) {
  const Tensor table = store.create(kUnnamed, {2, 3}).uniform_();
  const Tensor other = table.clone();
  store.publish("model", {{"dense", table.t()}, {"gaps", other.slice(1, 0, 2).t()}});
  const Bundle bundle = store.bundle("model");
  EXPECT_THAT(bundle["dense"].stride(), ElementsAre(1, 3));
  EXPECT_EQ(bundle["dense"].tolist<float>(), table.t().tolist<float>());
  EXPECT_TRUE(bundle["gaps"].is_contiguous());
}

TEST_F(Bundles, APrivateWriteLeavesEveryOtherMemberFollowingTheStore) {
  std::vector<MemberSpec> specs;
  for (const std::int64_t size : {1, 0, 1, 3000, 1, 1024, 1, 0})
    specs.push_back({std::to_string(specs.size()), {size}, DType::kInt32});
  store.stage("model", specs).commit();
  const Bundle writable = store.bundle("model", {.readonly = false});
  for (std::size_t edited = 0; edited < specs.size(); ++edited) {
    const std::vector<std::shared_ptr<void>> starts = store.bundle("model").map_copy_on_write();
    const auto elements = [&](std::size_t i) {
      return std::span(static_cast<int*>(starts[i].get()),
                       static_cast<std::size_t>(specs[i].shape[0]));
    };
    std::ranges::fill(elements(edited), -1);
    const int value = static_cast<int>(edited) + 1;
    for (const auto& [key, tensor] : writable) tensor.fill_(value);
    for (std::size_t i = 0; i < specs.size(); ++i) {
      const std::span<int> seen = elements(i);
      EXPECT_EQ(std::ranges::count(seen, i == edited ? -1 : value), std::ssize(seen)) << i;
    }
  }
}

TEST_F(Bundles, ATornMemberIsHandedOutOnlyInsideAGuardThatAcceptsIt) {
  publish(1);
  const Bundle bundle = store.bundle("model", {.readonly = false});
  const Tensor member = bundle["z"];
  member.write().tear();
  EXPECT_TRUE(bundle.torn());
  EXPECT_ERROR(kTorn, "\"model:z\" is torn", member.data<const float>());
  EXPECT_ERROR(kTorn, "is torn", member.span<float>());
  EXPECT_ERROR(kTorn, "is torn", member.at<float>({0}));
  EXPECT_ERROR(kTorn, "is torn", member.map_copy_on_write());
  EXPECT_ERROR(kTorn, "is torn", bundle.map_copy_on_write());
  EXPECT_ERROR(kTorn, "is torn", bundle.read());
  {
    const Guard guard = bundle.read({.allow_torn = true});
    EXPECT_EQ(member.at<float>({0}), 1);
  }
  {
    const Guard guard = bundle.write({.repair = true});
    member.span<float>()[0] = 2;
  }
  EXPECT_EQ(member.at<float>({0}), 2);
  bundle.write().tear();
  bundle.clear_torn();
  EXPECT_FALSE(bundle.torn());
}

TEST_F(Bundles, AWatchReportsEachChangeOnceAcrossARestart) {
  const Signal ready;
  const Signal seen;
  Child watcher([&] {
    std::string events;
    store.watch(
        "m",
        [&](const Event& event) {
          events += std::to_string(static_cast<int>(event.type)) + event.name + " ";
          seen.post();
          return event.name != "m-last";
        },
        [&] { ready.post(); });
    require(events == "2model 1m2 3model 1m-last ", events.c_str());
  });
  ready.await();
  publish(1);
  store.create("other", {});
  store.create("m2", {});
  seen.await();
  seen.await();
  watcher.stop();
  EXPECT_EQ(daemon.terminate(), 0);
  daemon.start();
  store.remove("model");
  store.create("m-last", {});
  watcher.resume();
  EXPECT_EQ(watcher.wait(), 0);
}

TEST_F(Bundles, AWatchThatMissedChangesSaysSo) {
  const auto lose_a_change = [&] {
    publish(1);
    daemon.kill();
    daemon.start();
  };
  EXPECT_ERROR(kConflict, "no longer known",
               store.watch(
                   "", [&](const Event&) { return lose_a_change(), true; }, [&] { publish(0); }));
}

TEST_F(Bundles, LockAsAWholeHoweverManyMembers) {
  std::vector<MemberSpec> members;
  members.reserve(50'000);
  for (int i = 0; i < 50'000; ++i)
    members.push_back({"layers.attention.weight." + std::to_string(i), {2}});
  store.stage("wide", members).commit();
  const Bundle bundle = store.bundle("wide", {.readonly = false});
  const Tensor last = bundle[members.back().key];
  Child reader = holder([&] { return bundle.read(); });
  EXPECT_ERROR(kTimeout, "for reading", last.write(kNoWait));
  reader.kill();
  bundle.write().release();
  EXPECT_EQ(last.version(), 1);
}

}  // namespace
}  // namespace tensord::test
