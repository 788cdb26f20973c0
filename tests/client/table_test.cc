// Tables through the C++ interface. tests/python/test_tables.py compares them with a model.
#include <thread>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using testing::IsEmpty;

template <typename T>
std::vector<T> listed(std::span<const T> values) {
  return {values.begin(), values.end()};
}

class Tables : public StoreTest {
 protected:
  const std::vector<Field> fields = {Field::fixed("emb", {2}, DType::kFloat32),
                                     Field::variable("tokens", DType::kInt32), Field::text("text"),
                                     Field::bytes("jpeg")};
  const std::vector<std::vector<std::int32_t>> tokens = {{7, 8, 9}, {}};
  const Tensor emb = arange(kUnnamed, {2, 2});
  const Table docs = store.table("docs", fields);

  std::int64_t append_two() const {
    return docs.append(
        {{"emb", emb}, {"tokens", tokens}, {"text", {"żółć", ""}}, {"jpeg", {"\xFF\xD8", "b"}}});
  }
};

TEST_F(Tables, RowsComeBackAsViewsAndAsCopies) {
  EXPECT_EQ(docs.rows().size(), 0);
  EXPECT_EQ(append_two(), 0);
  EXPECT_EQ(append_two(), 2);
  const Table opened = store.table("docs");
  EXPECT_EQ(opened.fields(), fields);
  EXPECT_EQ(opened.size(), 4);

  const Row row = opened[-2];
  EXPECT_THAT(listed(row.span<float>("emb")), ElementsAre(0, 1));
  EXPECT_THAT(listed(row.span<std::int32_t>("tokens")), ElementsAre(7, 8, 9));
  EXPECT_EQ(row.text("text"), "żółć");
  EXPECT_THAT(listed(row.span<std::uint8_t>("jpeg")), ElementsAre(0xFF, 0xD8));
  EXPECT_EQ(row.span<float>("emb").data(), opened.column("emb")[2].span<const float>().data());

  for (const Rows& rows : {opened.rows(1, -1), opened.gather(std::vector<std::int64_t>{3, 0})}) {
    EXPECT_THAT(listed(rows.span<float>("emb")), ElementsAre(2, 3, 0, 1));
    EXPECT_THAT(listed(rows.span<std::int32_t>("tokens")), ElementsAre(7, 8, 9));
    EXPECT_THAT(listed(rows.span<std::int32_t>("tokens", 0)), IsEmpty());
    EXPECT_EQ(rows.text("jpeg", 0), "b");
    EXPECT_ERROR(kInvalidArgument, "out of range for 2 rows", rows.text("text", 2));
  }
  EXPECT_ERROR(kInvalidArgument, "the index 4 is out of range", opened[4]);
  EXPECT_ERROR(kInvalidArgument, "was accessed as float64", row.span<double>("emb"));
  EXPECT_ERROR(kNotFound, R"(no field "x")", row.text("x"));
  EXPECT_ERROR(kInvalidArgument, "no tensor can hold", opened.column("tokens"));
  EXPECT_ERROR(kPermissionDenied, "a table's field", opened.column("emb").add_(1));
  EXPECT_EQ(store.claim_table(docs.make_reference()).size(), 4);
}

TEST_F(Tables, ABadBatchIsRefusedByField) {
  const auto with = [&](const std::string& key, const Column& column) {
    std::vector<std::pair<std::string, Column>> columns = {
        {"emb", emb}, {"tokens", tokens}, {"text", {"a", "b"}}, {"jpeg", {"a", "b"}}};
    std::erase_if(columns, [&](const auto& each) { return each.first == key; });
    columns.emplace_back(key, column);
    return docs.append(columns);
  };
  using Longs = std::vector<std::vector<std::int64_t>>;
  EXPECT_ERROR(kInvalidArgument, R"(no field "x")", with("x", emb));
  EXPECT_ERROR(kInvalidArgument, R"("tokens" is missing)", docs.append({{"emb", emb}}));
  EXPECT_ERROR(kInvalidArgument, "given twice", docs.append({{"emb", emb}, {"emb", emb}}));
  EXPECT_ERROR(kInvalidArgument, R"("text" has 1 rows)", with("text", {"a"}));
  EXPECT_ERROR(kInvalidArgument, "put a single row in a list", with("emb", emb[0]));
  EXPECT_ERROR(kInvalidArgument, "cannot take text", with("emb", {"a", "b"}));
  EXPECT_ERROR(kInvalidArgument, "cannot take numbers", with("jpeg", tokens));
  EXPECT_ERROR(kInvalidArgument, "not valid UTF-8", with("text", {"a", "\xFF"}));
  EXPECT_ERROR(kInvalidArgument, R"(append "docs": field "tokens": the value 2147483648 does not)",
               with("tokens", Longs{{1}, {1L << 31}}));
  EXPECT_EQ(docs.size(), 0);
  EXPECT_EQ(with("tokens", Longs{{1}, {-(1L << 31)}}), 0);
}

TEST_F(Tables, AreCreatedOrOpened) {
  EXPECT_EQ(store.table("docs", {fields.rbegin(), fields.rend()}).fields(), fields);
  EXPECT_ERROR(kAlreadyExists, R"("tokens" int32 [*])", store.table("docs", {fields[0]}));
  EXPECT_ERROR(kInvalidArgument, "must be fixed", store.table("x", fields, {.capacity = 3}));
  EXPECT_ERROR(kInvalidArgument, "repeated", store.table("x", {fields[0], fields[0]}));
  EXPECT_ERROR(kInvalidArgument, "use table", store.open("docs"));
  EXPECT_ERROR(kNotFound, "", store.table("x"));
  EXPECT_ERROR(kOutOfMemory, "", store.table("x", {fields[0]}, {.capacity = 1L << 38}));
  EXPECT_EQ(store.status().table_count, 1);
  store.remove("docs");
  EXPECT_TRUE(docs.stale());
  EXPECT_EQ(append_two(), 0);
}

TEST_F(Tables, ThreadsAppendAndReadARingAtOnce) {
  constexpr std::int64_t kWidth = 4096;  // Which leaves 8 spare positions.
  constexpr std::int64_t kAppends = 200;
  const Table ring =
      store.table(kUnnamed, {Field::fixed("x", {kWidth}, DType::kInt64)}, {.capacity = 16});
  const auto append = [&](std::int64_t rows) {
    for (std::int64_t i = 0; i < kAppends; ++i)
      ring.append({{"x", std::vector(rows, std::vector(kWidth, i * 100 + rows))}});
  };
  const std::jthread few(append, 1);
  const std::jthread many(append, 20);
  ring.wait(16);
  while (ring.appended() < 21 * kAppends) {
    const Rows rows = ring.rows();
    ASSERT_EQ(rows.size(), 16);
    for (std::int64_t i = 0; i < rows.size(); ++i) {
      const std::span row = rows.span<std::int64_t>("x", i);
      ASSERT_EQ(std::ranges::count(row, row[0]), kWidth);
    }
  }
}

TEST_F(Tables, AWaitEndsWithTheRowsOrWithTheStore) {
  EXPECT_ERROR(kTimeout, "only 0 of 1 rows", docs.wait(1, 1ms));
  Child appender([&] { append_two(); });
  EXPECT_EQ(docs.wait(1), 2);
  EXPECT_EQ(appender.wait(), 0);
  store.shutdown(true);
  EXPECT_ERROR(kConflict, "purged", docs.wait(3));
  EXPECT_ERROR(kConflict, "purged", [&] {
    while (true) append_two();
  }());
  daemon.kill();
  daemon.start();
}

}  // namespace
}  // namespace tensord::test
