// Free-form messages from C++. tests/python/test_free_form.py has the states and the damage.
#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using FreeForms = StoreTest;

TEST_F(FreeForms, TensorsAndTextArriveWithTheirTies) {
  const Channel jobs = store.channel("jobs", FreeForm(1024));
  const Tensor table = arange(kUnnamed, {2, 3});
  EXPECT_EQ(
      jobs.put({{"all", table}, {"row", table[1]}, {"ids", std::vector{7, 8}}}, {{"text", "hi"}}),
      0);
  const Channel opened = store.channel("jobs");
  EXPECT_EQ(opened.capacity(), 1024);
  EXPECT_TRUE(opened.fields().empty());
  Message message = opened.receive();
  EXPECT_EQ(message.metadata(), (Metadata{{"text", "hi"}}));
  EXPECT_THAT(message.tensors(),
              ElementsAre(testing::Key("all"), testing::Key("row"), testing::Key("ids")));
  const Tensor ids = message["ids"];
  message["all"].add_(10);
  EXPECT_THAT(message["row"].tolist<float>(), ElementsAre(13, 14, 15));
  EXPECT_ERROR(kNotFound, "but has text", message["text"]);
  EXPECT_ERROR(kInvalidArgument, "pick a tensor by its key", message.tensor());
  message.requeue();
  EXPECT_THAT(opened.receive()["row"].tolist<float>(), ElementsAre(3, 4, 5));
  jobs.put({{"ids", std::vector{1, 2}}});
  EXPECT_THAT(ids.tolist<int>(), ElementsAre(7, 8));
}

TEST_F(FreeForms, WhatIsRefusedTakesNoSlotAndDropsNothing) {
  const Channel jobs = store.channel("jobs", FreeForm(1000), {1, Overflow::kDropOldest});
  jobs.put({{"a", std::vector<std::uint8_t>(1000)}});
  EXPECT_ERROR(kInvalidArgument, "has 1001 bytes",
               jobs.put({{"a", std::vector<std::uint8_t>(1000)}}, {{"b", "x"}}));
  EXPECT_ERROR(kInvalidArgument, "member \"a\"", jobs.put({{"a", 1}}));
  EXPECT_ERROR(kInvalidArgument, "UTF-8", jobs.put({}, {{"a", "\xff"}}));
  EXPECT_ERROR(kInvalidArgument, "use put", jobs.send());
  EXPECT_EQ(jobs.receive(kNoWait).sequence(), 0);
  EXPECT_EQ(jobs.status().dropped, 0);
}

TEST_F(FreeForms, ATornOperandDropsNothingEither) {
  const Channel jobs = store.channel("jobs", FreeForm(1000), {1, Overflow::kDropOldest});
  const Tensor torn = arange(kUnnamed, {4});
  jobs.put({{"a", torn}});
  tear(torn);
  EXPECT_ERROR(kTorn, "put", jobs.put({{"a", torn}}));
  EXPECT_EQ(jobs.receive(kNoWait).sequence(), 0);
}

TEST_F(FreeForms, TheKindsOfChannelAreNotMistakenForEachOther) {
  const Channel fixed = store.channel("fixed", {1}, DType::kInt8);
  fixed.send().commit();
  EXPECT_EQ(fixed.capacity(), std::nullopt);
  EXPECT_ERROR(kInvalidArgument, "has fixed fields", fixed.put({}));
  EXPECT_ERROR(kInvalidArgument, "has fixed fields", fixed.receive().metadata());
  EXPECT_ERROR(kAlreadyExists, "free-form messages of up to 5 bytes",
               store.channel("fixed", FreeForm(5)));
  EXPECT_ERROR(kInvalidArgument, "capacity", store.channel("none", FreeForm(0)));
}

TEST_F(FreeForms, TryPutReturnsNothingIfTheChannelIsFull) {
  const Channel jobs = store.channel(kUnnamed, FreeForm(10), {.slots = 1});
  EXPECT_EQ(jobs.try_put({}), 0);
  EXPECT_EQ(jobs.try_put({}), std::nullopt);
}

}  // namespace
}  // namespace tensord::test
