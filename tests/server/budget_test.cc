#include "server/memory/budget.h"

#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace tensord::server {
namespace {

constexpr std::uint64_t kMiB = 1 << 20;

using Files = std::map<std::string, std::string>;

template <typename Result>
Result read_given(Result (*read)(const std::string&), const Files& files) {
  const test::TemporaryFolder root;
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    test::write_file(root / name, text);
  }
  return read(root.path());
}

std::uint64_t memory_limit_given(const Files& files) {
  return read_given(read_machine_limits, files).memory_bytes;
}

TEST(Budget, FollowsTheTightestCgroup) {
  EXPECT_EQ(memory_limit_given({{"proc/self/cgroup", "0::/a/b\n"},
                                {"sys/fs/cgroup/a/b/memory.max", "max\n"},
                                {"sys/fs/cgroup/a/memory.max", "1000\n"},
                                {"sys/fs/cgroup/memory.max", "2000\n"}}),
            1000);
  EXPECT_EQ(memory_limit_given({{"proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/1\n0::/\n"},
                                {"sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"}}),
            3000);
}

TEST(Budget, FollowsTheLowerOfMemoryHighAndMemoryMax) {
  const auto limit_given = [](const char* high, const char* max) {
    return memory_limit_given({{"proc/self/cgroup", "0::/a/b\n"},
                               {"sys/fs/cgroup/a/memory.high", high},
                               {"sys/fs/cgroup/a/b/memory.high", "max\n"},
                               {"sys/fs/cgroup/a/b/memory.max", max}});
  };
  EXPECT_EQ(limit_given("1000\n", "max\n"), 1000);
  EXPECT_EQ(limit_given("1000\n", "2000\n"), 1000);
  EXPECT_EQ(limit_given("3000\n", "2000\n"), 2000);
}

TEST(Budget, SlackEndsATenthBelowAnyCgroupsLimitAndIgnoresCachedFiles) {
  EXPECT_EQ(read_given(read_slack, {{"proc/self/cgroup", "0::/a/b\n"},
                                    {"sys/fs/cgroup/a/b/memory.max", "1000\n"},
                                    {"sys/fs/cgroup/a/b/memory.current", "100\n"},
                                    {"sys/fs/cgroup/a/memory.high", "2000\n"},
                                    {"sys/fs/cgroup/a/memory.current", "1990\n"},
                                    {"sys/fs/cgroup/a/memory.stat",
                                     "file 900\nshmem 600\ninactive_file 200\nactive_file 100\n"}}),
            110);
  EXPECT_EQ(read_given(read_slack, {{"proc/self/cgroup", "4:memory:/docker/1\n"},
                                    {"sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"},
                                    {"sys/fs/cgroup/memory/memory.usage_in_bytes", "990\n"},
                                    {"sys/fs/cgroup/memory/memory.stat",
                                     "active_file 1\ntotal_active_file 50\n"}}),
            -40);
}

TEST(Budget, SlackEndsWhenRamIsShort) {
  const auto slack_given = [](std::uint64_t available_kib) {
    return read_given(read_slack, {{"proc/meminfo", "MemFree: 1 kB\nMemAvailable:  " +
                                                        std::to_string(available_kib) + " kB\n"}});
  };
  const std::uint64_t ram_kib = memory_limit_given({}) / 1024;
  EXPECT_LT(slack_given(ram_kib / 11), 0);
  EXPECT_GT(slack_given(ram_kib / 9), 0);
}

TEST(Budget, LeavesTheDaemonRoomToLive) {
  EXPECT_EQ(choose_budget(std::nullopt, {64 * kMiB, 4096 * kMiB}), 48 * kMiB);
  EXPECT_EQ(choose_budget(std::nullopt, {4096 * kMiB, 400 * kMiB}), 300 * kMiB);
  EXPECT_EQ(choose_budget(100 * kMiB, {4096 * kMiB, 4096 * kMiB}), 100 * kMiB);
  EXPECT_EQ(choose_budget(8192 * kMiB, {8192 * kMiB, 4096 * kMiB}), 3840 * kMiB);
}

}  // namespace
}  // namespace tensord::server
