// What containers and hard limits do to a store: namespaces, other users, a small tmpfs, few
// descriptors.
#include <grp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

constexpr uid_t kStranger = 54321;
constexpr gid_t kGuests = 54322;

void enter(int namespaces) {
  require(unshare(CLONE_NEWNS | namespaces) == 0 &&
              mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0,
          "unshare failed");
}

void mount_tmpfs(const char* path, const char* options) {
  require(mount("tmpfs", path, "tmpfs", 0, options) == 0, "mount failed");
}

// Runs `body` as pid 1, with its own /proc, /dev/shm and IPC. Killing the returned process kills
// it.
Child container(const std::function<void()>& body) {
  return Child([&] {
    enter(CLONE_NEWPID | CLONE_NEWIPC);
    _exit(Child([&] {
            require(getpid() == 1 && mount("proc", "/proc", "proc", 0, nullptr) == 0);
            mount_tmpfs("/dev/shm", "size=64k");
            body();
          }).wait());
  });
}

void become(uid_t user, gid_t group) {
  require(setgroups(0, nullptr) == 0 && setgid(group) == 0 && setuid(user) == 0, "setuid failed");
  prctl(PR_SET_PDEATHSIG, SIGKILL);
}

class Containers : public StoreTest {
 protected:
  void SetUp() override {
    if (container([] { become(kStranger, kGuests); }).wait() != 0)
      GTEST_SKIP() << "needs the right to unshare, mount and change user";
  }

  // For a test that starts its own daemon among its own mounts.
  static void with_private_mounts(const std::function<void()>& body) {
    EXPECT_EQ(Child([&] {
                enter(0);
                body();
              }).wait(),
              0);
  }
};

TEST_F(Containers, TwoClientsAreEachPid1AndOnlyTheKilledOnesLocksGo) {
  for (const char* name : {"a", "b"}) store.create(name, {});
  const Signal held;
  const auto hold = [&](const char* name) {
    Child child = container([&] {
      const Guard guard = daemon.connect().open(name).write();
      held.post();
      sleep_forever();
    });
    held.await();
    return child;
  };
  Child first = hold("a");
  const Child second = hold("b");
  Child waiter = container([&] { daemon.connect().open("b").add_(1); });
  waiter.kill();
  first.kill();
  EXPECT_ERROR(kTorn, "is torn", store.open("a").write());
  EXPECT_ERROR(kTimeout, "held for writing by pid 1 ", store.open("b").write(50ms));
}

TEST_F(Containers, AClientNeedsOnlyTheSocketsFolderAndOutlastsARestart) {
  const TemporaryFolder root;
  const Signal attached;
  Child client = container([&] {
    for (const char* folder : {"run", "proc"}) fs::create_directory(root / folder);
    require(mount(fs::path(daemon.socket()).parent_path().c_str(), (root / "run").c_str(), nullptr,
                  MS_BIND, nullptr) == 0);
    require(mount("proc", (root / "proc").c_str(), "proc", 0, nullptr) == 0 &&
            chroot(root.path().c_str()) == 0);
    const Store inside = connect("/run/tensord.sock");
    const Channel channel = inside.channel("c", {kMiB}, DType::kInt8);
    attached.post();
    Slot slot = channel.send();
    slot.copy_(inside.open("late", {.timeout = 120s}));
    slot.commit();
  });
  attached.await();
  daemon.kill();
  daemon.start();
  store.create("late", {kMiB}, DType::kInt8, {.fill = 7});
  EXPECT_EQ(client.wait(), 0);
  EXPECT_EQ(store.channel("c").receive(kNoWait).span<std::int8_t>().back(), 7);
}

TEST_F(Containers, TheDaemonsContainerIsReplaced) {
  const Tensor x = store.create("x", {}).fill_(1);
  const Child reader = holder([&] { return x.read(); });
  for (int round = 0; round < 2; ++round) {
    daemon.kill();
    ASSERT_TRUE(eventually([&] {
      return static_cast<bool>(throws([&] { connect(daemon.socket(), {.timeout = kNoWait}); },
                                      ErrorCode::kUnavailable, "no daemon"));
    }));
    daemon.start([] {
      enter(CLONE_NEWPID | CLONE_NEWIPC);
      if (fork() != 0) sleep_forever();
      prctl(PR_SET_PDEATHSIG, SIGKILL);
    });
    EXPECT_EQ(store.status().pid, 1);
    EXPECT_ERROR(kTimeout, "held for reading", store.open("x").write(kNoWait));
    EXPECT_EQ(store.open("x").item<int>(), 1);
  }
}

TEST_F(Containers, AnotherUserGetsInOnlyThroughTheGroup) {
  const Daemon shared({"--group", std::to_string(kGuests)});
  for (const Daemon* server : {&std::as_const(daemon), &shared}) {
    fs::permissions(fs::path(server->socket()).parent_path(), fs::perms::others_exec,
                    fs::perm_options::add);
    Child([&] { server->connect().create("x", {}); }).wait();
    const auto is_kept_out = [&] {
      require(throws([&] { server->connect(); }, ErrorCode::kPermissionDenied, "cannot connect"));
      for (const std::string& file : {server->socket() + ".fd", server->segment_files().at(0),
                                      server->state_folder() + "/catalog.db"})
        require(access(file.c_str(), R_OK) != 0 && errno == EACCES);
    };
    EXPECT_EQ(Child([&] {
                become(kStranger, server == &shared ? kStranger : kGuests), is_kept_out();
              }).wait(),
              0);
  }
  Child guest = holder([&] {
    become(kStranger, kGuests);
    const Tensor x = shared.connect().open("x");
    require(Child([&] { x.add_(1); }).wait() == 0);
    return x.write();
  });
  const Tensor x = shared.connect().open("x");
  EXPECT_ERROR(kTimeout, "uid 54321", x.read(kNoWait));
  guest.kill();
  EXPECT_TRUE(x.torn());
}

TEST_F(Containers, ASmallTmpfsIsAnErrorAtCreate) {
  with_private_mounts([] {
    mount_tmpfs("/dev/shm", "size=64m");
    require(Daemon().connect().status().limit_bytes == 48 * kMiB);
    const Daemon own({"--memory-limit", "1GiB"});
    const Store small = own.connect();
    require(throws([&] { small.create("x", {128 * kMiB}, DType::kUInt8); }, ErrorCode::kOutOfMemory,
                   "free in /dev/shm"));
    require(own.segment_files().empty());
    small.create("x", {60 * kMiB}, DType::kUInt8).fill_(1);
  });
}

TEST_F(Containers, ATmpfsThatOthersFillCanStillBeEmptied) {
  with_private_mounts([] {
    mount_tmpfs("/dev/shm", "size=32m");
    Daemon own;
    const Store small = own.connect();
    for (const char* name : {"a", "b"}) small.create(name, {4 * kMiB}, DType::kUInt8, {.fill = 1});
    const Tensor b = small.open("b");
    write_file("/dev/shm/hog", std::string(32 * kMiB, 'x'));
    require(
        throws([&] { small.create("c", {kMiB}); }, ErrorCode::kOutOfMemory, "free in /dev/shm"));
    require(Child([&] { b.add_(1); }).wait() == 0, "a lock needs no room");
    own.kill();
    own.start();
    small.remove("a");
    require(small.create("c", {kMiB}, DType::kUInt8).numel() == kMiB &&
            small.open("b")[-1].item<int>() == 2);
  });
}

TEST_F(Containers, ADaemonKilledAt70PercentComesBackBesideAnother) {
  with_private_mounts([] {
    mount_tmpfs("/dev/shm", "size=100m");
    Daemon ours;
    const Daemon theirs;
    theirs.connect().create("x", {10 * kMiB}, DType::kUInt8, {.fill = 1});
    ours.connect().create("x", {60 * kMiB}, DType::kUInt8, {.fill = 2});
    const std::uint64_t used = ours.connect().status().used_bytes;
    ours.kill();
    ours.start();
    require(ours.connect().status().used_bytes == used &&
            ours.connect().open("x")[-1].item<int>() == 2);
    require(throws([&] { ours.connect().create("y", {20 * kMiB}, DType::kUInt8); },
                   ErrorCode::kOutOfMemory, "--memory-limit"));
    require(theirs.connect().open("x")[-1].item<int>() == 1);
  });
}

// The limit is a file that we write, not one that the kernel enforces.
TEST_F(Containers, ACgroupLimitBelowTheTmpfsCapsTheBudget) {
  with_private_mounts([] {
    mount_tmpfs("/sys/fs/cgroup", "size=64k");
    fs::create_directory("/sys/fs/cgroup/memory");
    for (const char* file : {"memory.max", "memory/memory.limit_in_bytes"})
      write_file("/sys/fs/cgroup/" + std::string(file), std::to_string(128 * kMiB));
    const Daemon own({"--memory-limit", "1GiB"});
    require(own.log().find("lowered --memory-limit to 96.0 MiB") != std::string::npos);
    require(throws([&] { own.connect().create("x", {128 * kMiB}, DType::kUInt8); },
                   ErrorCode::kOutOfMemory, "of 96.0 MiB"));
  });
}

}  // namespace
}  // namespace tensord::test
