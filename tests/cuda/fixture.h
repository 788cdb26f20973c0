// The contract suite runs on the real driver and on the simulated one: whichever is loaded.
#pragma once

#include "tests/support/store_test.h"

namespace tensord::test {

bool is_simulated();

#define SKIP_UNLESS_SIMULATED() \
  if (!is_simulated()) GTEST_SKIP() << "only the simulated driver fails on request"

// Sets an environment variable for this process and those that it starts.
class Variable {
 public:
  Variable(const char* name, const std::string& value);
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable();

 private:
  const char* name_;
  std::optional<std::string> before_;
};

// For each way of sharing.
class Gpu : public StoreTest, public testing::WithParamInterface<std::string> {
 protected:
  Gpu()
      : StoreTest({"--cuda-sharing", GetParam(), "--cuda-memory-limit", "256MiB", "--cuda-grace-ms",
                   "50"}) {}

  void SetUp() override;
  void TearDown() override;

  Tensor integers(Name name, const Shape& shape = {2}, std::int32_t fill = 0) const {
    return store.create(name, shape, DType::kInt32, {.device = "cuda", .fill = fill});
  }

  std::uint64_t used_bytes() const { return store.status().gpus.at(0).used_bytes; }

  // CUDA does not survive a fork, so a worker is this program again. `prefix` comes before it.
  Child worker(void (*body)(const Store&), std::vector<std::string> prefix = {}) const;

  Output tensorctl(std::vector<std::string> words) const;

  // The values, as another process reads them.
  std::string elsewhere(const std::string& name) const;
};

}  // namespace tensord::test
