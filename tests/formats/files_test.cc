// load and save. The files are written out by hand here, from the format's specification.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using namespace std::string_literals;

std::string safetensors(const std::string& header, const std::string& data) {
  const std::uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

std::string entry(const std::string& key, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return "\"" + key + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + "}";
}

class Files : public StoreTest {
 protected:
  Bundle load(const std::string& bytes, const LoadOptions& options = {}) const {
    write_file(path, bytes);
    store.load("model", path, options);
    return store.bundle("model");
  }

  TemporaryFolder folder;
  std::string path = folder / "model.safetensors";
  // One byte, then a float32 1.5 that is not aligned in the file.
  std::string mixed =
      safetensors("{" + entry("w", "F32", "[]", "[1,5]") + "," + entry("b", "I8", "[1]", "[0,1]") +
                      "," + entry("e", "F16", "[2,0,3]", "[5,5]") + "," +
                      entry("f", "F16", "[0]", "[5,5]") + R"(,"__metadata__":{"format":"pt"}})",
                  "\xfe\x00\x00\xc0\x3f"s);
};

TEST_F(Files, LoadAlignsAndKeepsOrderAndMetadata) {
  const Bundle model = load(mixed);
  EXPECT_EQ(model.begin()->first, "w");
  EXPECT_EQ(model["w"].item(), Scalar(1.5));
  EXPECT_EQ(model["b"].item(), Scalar(-2));
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(model["b"].data_ptr()) % 64, 0);
  EXPECT_EQ(model["e"].shape(), (Shape{2, 0, 3}));
  EXPECT_FALSE(model["e"].shares_storage(model["f"]));
  EXPECT_EQ(model.metadata(), (Metadata{{"format", "pt"}}));
  for (const char* header : {"{}", R"({"__metadata__":null})", R"({"__metadata__":{}}   )"}) {
    EXPECT_EQ(load(safetensors(header, "")).size(), 0);
  }
}

TEST_F(Files, LoadConvertsOnlyFloats) {
  const Bundle model = load(mixed, {.dtype = DType::kBFloat16});
  EXPECT_EQ(model["w"].data<const BFloat16>()->bits(), 0x3FC0);
  EXPECT_EQ(model["b"].dtype(), DType::kInt8);
}

TEST_F(Files, ADamagedFileIsNamedWithTheCauseAndChangesNothing) {
  const std::uint64_t version = load(mixed).version();
  const std::uint64_t used = store.status().used_bytes;
  const auto one = [](const std::string& shape, const std::string& offsets,
                      const std::string& dtype = "U8") {
    return safetensors("{" + entry("x", dtype, shape, offsets) + "}", "abcd");
  };
  const auto two = [](const std::string& key, const std::string& offsets) {
    return safetensors(
        "{" + entry("x", "U8", "[2]", "[0,2]") + "," + entry(key, "U8", "[2]", offsets) + "}",
        "abcd");
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"This is a text file.", "not a safetensors file"},
      {safetensors("{\"x\":", ""), "not valid JSON"},
      {safetensors("{\"\xff\":1}", ""), "not valid JSON"},
      {safetensors("[]", ""), "not a JSON object"},
      {safetensors("{\"x\":" + std::string(100'000, '['), ""), "nests"},
      {safetensors(R"({"x":1})", ""), "no dtype"},
      {safetensors(R"({"x":1e999})", ""), "out of range"},
      {safetensors(R"({"__metadata__":{"epoch":3}})", ""), "strings to strings"},
      {one("[3]", "[0,4]"), "takes 3 bytes"},
      {one("[4]", "[4,0]"), "takes 4 bytes"},
      {one("[-4]", "[0,4]"), "whole numbers"},
      {one("[4.0]", "[0,4]"), "whole numbers"},
      {one("[4294967296,4294967296]", "[0,0]"), "overflows"},
      {one("[1099511627776]", "[0,1099511627776]"), "truncated"},
      {one("[2]", "[0,2]"), "trailing bytes"},
      {one("[2]", "[2,4]"), "starts at byte 2"},
      {two("y", "[1,3]"), "starts at byte 1"},
      {two("x", "[2,4]"), "repeated"},
      {two("\\u001b", "[2,4]"), "control character"},
  };
  for (const auto& test : cases) {
    EXPECT_ERROR(kInvalidArgument, test.second, load(test.first));
    EXPECT_ERROR(kInvalidArgument, path, load(test.first));
  }
  for (std::size_t size = 0; size < mixed.size(); ++size)
    EXPECT_ERROR(kInvalidArgument, "truncated", load(mixed.substr(0, size)));
  EXPECT_ERROR(kUnsupported, "no dtype \"F2\"", load(one("[16]", "[0,4]", "F2")));
  EXPECT_ERROR(kNotFound, "No such file", store.load("model", folder / "absent"));
  EXPECT_ERROR(kInvalidArgument, "not a regular file",
               store.load("model", TemporaryFolder().path()));
  EXPECT_EQ(store.bundle("model").version(), version);
  EXPECT_EQ(store.status().used_bytes, used);
}

TEST_F(Files, SaveWritesTheFormatExactly) {
  load(mixed);
  store.save("model:w", path);
  EXPECT_EQ(read_file(path),
            safetensors(R"({"__metadata__":{"format":"pt","tensord.displaced":"{}"},)"
                        R"("w":{"data_offsets":[0,4],"dtype":"F32","shape":[]}}   )",
                        "\x00\x00\xc0\x3f"s));
}

TEST_F(Files, SaveOverTheSourceRoundTrips) {
  load(mixed);
  store.open("model:w").add_(1);
  store.save("model", path);
  const Bundle again = load(read_file(path));
  EXPECT_EQ(again.begin()->first, "w");
  EXPECT_EQ(again["w"].item(), Scalar(2.5));
  EXPECT_EQ(again["b"].item(), Scalar(-2));
  EXPECT_EQ(again.metadata().at("format"), "pt");
}

TEST_F(Files, AFailedSaveLeavesTheOldFileAndNothingElse) {
  write_file(path, "old");
  const Tensor large = store.create("large", {kMiB});
  store.create("wide", {1}, DType::kComplex128);
  EXPECT_ERROR(kUnsupported, "complex128", store.save("wide", path));
  EXPECT_ERROR(kNotFound, "cannot create", store.save("large", folder / "absent/x"));
  EXPECT_EQ(
      Child([&] {
        const rlimit small{4096, 4096};
        setrlimit(RLIMIT_FSIZE, &small);
        std::signal(SIGXFSZ, SIG_IGN);
        require(throws([&] { store.save("large", path); }, ErrorCode::kOutOfMemory, "too large"));
      }).wait(),
      0);
  tear(large);
  EXPECT_ERROR(kTorn, "torn", store.save("large", path));
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST_F(Files, AChildForkedDuringAnHdf5LoadKeepsNeitherItsLockNorItsCache) {
  const std::string first = folder / "first.h5";
  const std::string second = folder / "second.h5";
  store.publish("model", {{"old", arange(kUnnamed, {2})}});
  store.save("model", first);
  store.publish("model", {{"new", arange(kUnnamed, {3})}});
  store.save("model", second);

  const Signal rewritten;
  std::optional<Child> child;
  const auto fork_a_loader = [&](std::uint64_t /*done*/, std::uint64_t /*total*/) {
    child.emplace([&] {
      rewritten.await();
      store.load("child", first);
    });
  };
  store.load("model", first, {.on_progress = fork_a_loader});
  const int file = open(first.c_str(), O_RDONLY | O_CLOEXEC);
  EXPECT_EQ(flock(file, LOCK_EX | LOCK_NB), 0);
  close(file);

  write_file(first, read_file(second));  // In place, so libhdf5 takes it for the same file.
  rewritten.post();
  ASSERT_EQ(child.value().wait(), 0);
  EXPECT_EQ(store.open("child:new")[2].item<int>(), 2);
}

TEST_F(Files, AShardThatIsReplacedDuringALoadIsRefused) {
  const auto write_shard = [&](const std::string& key) {
    write_file(folder / "new", safetensors("{" + entry(key, "U8", "[1]", "[0,1]") + "}", "x"));
    std::filesystem::rename(folder / "new", folder / key);
  };
  write_shard("a");
  write_shard("b");
  write_file(path, R"({"weight_map":{"a":"a","b":"b"}})");
  const auto replace = [&](std::uint64_t /*done*/, std::uint64_t /*total*/) { write_shard("b"); };
  EXPECT_ERROR(kInvalidArgument, "changed while", store.load("m", path, {.on_progress = replace}));
}

TEST_F(Files, LoadHandsThePicklesThatAnIndexNamesToItsCaller) {
  write_file(folder / "pytorch_model.bin.index.json",
             R"({"weight_map":{"a":"2","b":"1","c":"2"}})");
  for (const char* shard : {"1", "2"}) write_file(folder / shard, "\x80\x02\x8a\x0a\x6c\xfc\x9c");
  EXPECT_ERROR(kUnsupported, "pickles", store.load("model", folder.path()));
  const auto load_pytorch = [&](const std::vector<Shard>& files) {
    EXPECT_THAT(files, ElementsAre(testing::FieldsAre(folder / "1", ElementsAre("b")),
                                   testing::FieldsAre(folder / "2", ElementsAre("a", "c"))));
    return std::uint64_t{7};
  };
  EXPECT_EQ(store.load("model", folder.path(), {.load_pytorch = load_pytorch}), 7);
}

}  // namespace
}  // namespace tensord::test
