// A daemon that starts on damaged, missing or newer files says so, leaves them alone, and serves
// the rest.
#include <sqlite3.h>

#include <fstream>
#include <set>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

class Damage : public StoreTest {
 protected:
  Damage() {
    store.create("broken", {kMiB}, DType::kInt8, {.fill = 1});
    broken_file = daemon.segment_files().at(0);
    store.create("fine", {kMiB}, DType::kInt8, {.fill = 2});
    version = store.publish("model", {});
    daemon.terminate();
  }

  void change_catalog(const char* sql) const {
    sqlite3* database = nullptr;
    sqlite3_open(catalog.c_str(), &database);
    EXPECT_EQ(sqlite3_exec(database, sql, nullptr, nullptr, nullptr), SQLITE_OK);
    sqlite3_close(database);
  }

  static void overwrite(const std::string& path, std::streamoff offset, const std::string& bytes) {
    std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(offset) << bytes;
  }

  // Twice, since the second start must not clean up what the first has left alone.
  void expect_served_with(const std::vector<std::string>& complaints,
                          const std::vector<std::string>& names) {
    const std::string catalog_before = read_file(catalog);
    const bool catalog_is_at_fault =
        complaints[0].find(catalog + " cannot be used") != std::string::npos;
    const std::string segment_before = read_file(broken_file);
    for (int start = 0; start < 2; ++start) {
      daemon.start();
      for (const std::string& complaint : start == 0 ? complaints : std::vector<std::string>())
        EXPECT_THAT(daemon.log(), HasSubstr(complaint));
      if (start == 1) store.remove("new");
      std::vector<std::string> served;
      for (const Entry& entry : store.list()) served.push_back(entry.name);
      EXPECT_EQ(served, names);
      EXPECT_GT(store.publish("new", {}), version);
      store.status();  // Frees what it can.
      daemon.terminate();
      EXPECT_TRUE(read_file(broken_file) == segment_before);
      EXPECT_TRUE(!catalog_is_at_fault || read_file(catalog) == catalog_before);
    }
    daemon.start();
  }

  std::string catalog = daemon.state_folder() + "/catalog.db";
  std::string broken_file;
  std::uint64_t version = 0;
};

TEST_F(Damage, ASegmentOfANewerFormat) {
  overwrite(broken_file, 8, "\x06");
  expect_served_with({"cannot serve \"broken\"", "has format 6"}, {"broken", "fine", "model"});
  EXPECT_ERROR(kUnsupported, "upgrade tensord", store.open("broken"));
  EXPECT_EQ(store.open("fine")[0].item<int>(), 2);
}

TEST_F(Damage, ASegmentThatTookItsVersionWithIt) {
  fs::resize_file(broken_file, 0);
  daemon.start();
  EXPECT_GT(store.put("broken", 0, {.overwrite = true}).version(), std::uint64_t{1} << 50);
}

TEST_F(Damage, AnUnreadableRecordOfAName) {
  change_catalog("UPDATE entries SET contents = x'ff' WHERE name = CAST('broken' AS BLOB)");
  expect_served_with({catalog + " cannot be used", "cannot serve \"broken\"", broken_file},
                     {"fine", "model"});
  EXPECT_EQ(store.open("fine")[0].item<int>(), 2);
  EXPECT_GT(store.create("broken", {}).version(), 0);
  store.shutdown(true);
  EXPECT_TRUE(daemon.segment_files().empty());
}

TEST_F(Damage, AnImpossibleRecordOfASegment) {
  change_catalog(
      "UPDATE segments SET ticket = x'00' WHERE id = (SELECT segment FROM entries WHERE revision = "
      "1)");
  expect_served_with({catalog + " cannot be used", "cannot serve \"broken\""}, {"fine", "model"});
}

TEST_F(Damage, ACatalogThatIsGarbage) {
  overwrite(catalog, 0, std::string(2000, 'x'));
  expect_served_with({catalog + " cannot be used", "is damaged", broken_file}, {});
}

TEST_F(Damage, AMissingCatalog) {
  fs::remove(catalog);
  expect_served_with({catalog + " is missing", broken_file}, {});
}

TEST_F(Damage, ANewerCatalogIsServedAgainByAReleaseThatKnowsIt) {
  change_catalog("PRAGMA user_version = 2");
  expect_served_with({catalog + " cannot be used", "has format 2", broken_file}, {});
  daemon.kill();
  change_catalog("PRAGMA user_version = 1");
  daemon.start();
  EXPECT_EQ(store.open("broken")[0].item<int>(), 1);
}

TEST_F(Damage, AnyOnePageOfTheCatalog) {
  constexpr std::size_t kNames = 300;
  constexpr std::size_t kPageBytes = 1024;
  daemon.start();
  for (std::size_t i = 0; i < kNames; ++i)
    store.create("t" + std::to_string(i), {}, DType::kInt32, {.fill = i});
  daemon.terminate();
  const std::string whole = read_file(catalog);
  const std::size_t segment_count = daemon.segment_files().size();
  std::set<std::size_t> served;
  for (std::size_t offset = 0; offset < whole.size(); offset += kPageBytes) {
    for (const auto& file : fs::directory_iterator(daemon.state_folder())) {
      if (file.path().filename().string().starts_with("catalog")) fs::remove(file);
    }
    write_file(catalog, std::string(whole).replace(offset, kPageBytes, kPageBytes, '\xFF'));
    daemon.start();
    const std::vector<Entry> entries = store.list("t");
    if (!entries.empty()) {
      EXPECT_EQ("t" + std::to_string(store.open(entries.back().name).item<int>()),
                entries.back().name);
    }
    served.insert(entries.size());
    store.status();
    daemon.kill();
    ASSERT_EQ(daemon.segment_files().size(), segment_count) << "page at " << offset;
  }
  // All the names if the page holds none of them, and otherwise those that come before it.
  EXPECT_TRUE(served.contains(kNames));
  EXPECT_GT(served.size(), 10);
}

}  // namespace
}  // namespace tensord::test
