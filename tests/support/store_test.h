#pragma once

#include <gmock/gmock.h>

#include <numeric>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"

namespace tensord::test {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

inline constexpr std::int64_t kMiB = 1 << 20;

// Each test has a daemon of its own.
class StoreTest : public testing::Test {
 protected:
  explicit StoreTest(std::vector<std::string> arguments = {}) : daemon(std::move(arguments)) {}

  // 0, 1, 2 and so on, as float32.
  Tensor arange(Name name, const Shape& shape) const {
    Tensor tensor = store.create(name, shape);
    std::iota(tensor.span<float>().begin(), tensor.span<float>().end(), 0.0F);
    return tensor;
  }

  // A child that has taken the lock, and keeps it until it is killed.
  static Child holder(const std::function<Guard()>& take) {
    const Signal held;
    Child child([&] {
      const Guard guard = take();
      held.post();
      sleep_forever();
    });
    held.await();
    return child;
  }

  // A child that keeps what `take` returns until it is killed.
  template <typename Take>
  static Child keeper(const Take& take) {
    const Signal taken;
    Child child([&] {
      [[maybe_unused]] const auto kept = take();
      taken.post();
      sleep_forever();
    });
    taken.await();
    return child;
  }

  static void tear(const Tensor& tensor) {
    holder([&] { return tensor.write(); }).kill();
  }

  Daemon daemon;
  Store store = daemon.connect();
};

}  // namespace tensord::test
