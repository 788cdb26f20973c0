// Tensors on a GPU between processes: allocation, bundles, files, deaths and restarts.
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include "tests/cuda/caller.h"
#include "tests/cuda/fixture.h"

namespace tensord::test {
namespace {

using testing::Each;

std::vector<float> counting(std::size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

TEST_P(Gpu, ATensorOutlivesItsCreator) {
  EXPECT_EQ(worker([](const Store& s) {
              s.put("w", std::vector{1, 2, 3}, {.device = "cuda"});
            }).wait(),
            0);
  const Tensor w = store.open("w");
  EXPECT_EQ(w.device(), Device("cuda:0"));
  EXPECT_THAT(w.tolist<int>(), ElementsAre(1, 2, 3));
  EXPECT_EQ(w[1].item(), Scalar(2));
  EXPECT_EQ(store.list().at(0).device, store.status().gpus.at(0).uuid);
  EXPECT_ERROR(kInvalidArgument, "call cpu() first", w.span<int>());
  EXPECT_ERROR(kInvalidArgument, "call cpu() first", w.at<int>({0}));
  const Tensor readonly = store.open("w", {.readonly = true});
  EXPECT_ERROR(kPermissionDenied, "read-only", readonly.add_(1));
  EXPECT_THAT(w.slice(0, 1).add_(readonly.slice(0, 0, 2)).tolist<int>(), ElementsAre(3, 5));
}

TEST_P(Gpu, IsPrintedAndLentByDLPack) {
  const Tensor w = store.put("w", std::vector{1, 2, 3}, {.device = "cuda"});
  EXPECT_EQ(to_string(w), "tensord::Tensor([1, 2, 3], dtype=int32, device=cuda:0, name=\"w\")");
  EXPECT_ERROR(kInvalidArgument, "call cpu() first", w.accessor<int, 1>());
  const ArrayView lent = from_dlpack(to_dlpack(store.open("w", {.readonly = true}).slice(0, 1)));
  const Tensor copy = store.put(kUnnamed, lent);
  EXPECT_EQ(copy.device(), w.device());
  EXPECT_THAT(copy.tolist<int>(), ElementsAre(2, 3));
}

TEST_P(Gpu, AContendedCounterLosesNothing) {
  const Tensor counter = integers("counter", {1000});
  std::vector<Child> workers;
  workers.reserve(3);
  for (int i = 0; i < 3; ++i) {
    workers.push_back(worker([](const Store& s) {
      const Tensor shared = s.open("counter");
      for (int step = 0; step < 200; ++step) shared.add_(1);
    }));
  }
  for (Child& child : workers) EXPECT_EQ(child.wait(), 0);
  EXPECT_THAT(counter.tolist<int>(), Each(600));
  EXPECT_EQ(counter.version(), 600);
}

TEST_P(Gpu, NewMemoryHoldsZerosOrTheFill) {
  for (const Name name : {Name("x"), Name()}) {
    for (const std::int64_t count : {std::int64_t{3}, kMiB + 3}) {
      for (const std::complex<double> fill : {std::complex<double>(), {1.5, -2}}) {
        const Tensor x =
            store.create(name, {count}, DType::kComplex128, {.device = "cuda", .fill = fill});
        const auto values = x.tolist<std::complex<double>>();
        EXPECT_EQ(std::count(values.begin(), values.end(), fill), count);
        if (name) store.remove(*name);
      }
    }
  }
  EXPECT_EQ(integers("empty", {0, 3}).add_(1).cpu().numel(), 0);
}

TEST_P(Gpu, SmallTensorsArePacked) {
  std::vector<Tensor> held;
  held.reserve(1000);
  for (int i = 0; i < 1000; ++i)
    held.push_back(integers(i % 2 == 0 ? Name(std::to_string(i)) : kUnnamed, {1000}, i));
  EXPECT_LE(used_bytes(), 8 * kMiB);
  for (int i = 0; i < 1000; i += 37) {
    EXPECT_THAT(held[i].tolist<int>(), Each(i));
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(held[i].data_ptr()) % 256, 0);
  }
}

TEST_P(Gpu, TheBudgetIsKeptAndComesBack) {
  EXPECT_EQ(store.status().gpus.at(0).limit_bytes, 256 * kMiB);
  for (int round = 0; round < 3; ++round) {
    const Tensor big = integers("big", {40 * kMiB});
    store.remove("big");
    EXPECT_EQ(used_bytes(), 160 * kMiB);
    EXPECT_ERROR(kOutOfMemory, "needs 160.0 MiB but 96.0 MiB of 256.0 MiB is free on GPU-",
                 integers("more", {40 * kMiB}));
  }
  EXPECT_TRUE(eventually([&] { return store.status().used_bytes == 0 && used_bytes() == 0; }));
  EXPECT_THAT(tensorctl({"status"}).out, HasSubstr("256.0 MiB  0 B"));
}

TEST_P(Gpu, AnExistingNameMustBeInTheSamePlace) {
  integers("x", {2}, 7);
  const CudaSharing other = GetParam() == "vmm" ? CudaSharing::kIpc : CudaSharing::kVmm;
  EXPECT_THAT(
      store.create("x", {2}, DType::kInt32, {.device = "cuda", .exist_ok = true}).tolist<int>(),
      Each(7));
  EXPECT_ERROR(kAlreadyExists, "another device",
               store.create("x", {2}, DType::kInt32, {.exist_ok = true}));
  EXPECT_ERROR(kAlreadyExists, "another way",
               store.create("x", {2}, DType::kInt32, {"cuda", 0, true, other}));
  EXPECT_ERROR(kInvalidArgument, "the device is cpu",
               store.create("y", {2}, DType::kInt32, {.cuda_sharing = other}));
}

TEST_P(Gpu, CopiesCrossDevices) {
  // More than the staging buffers hold together.
  const std::vector<float> values = counting(12 * kMiB);
  const Tensor there = store.put(kUnnamed, ArrayView(values, {3 * kMiB, 4}), {.device = "cuda"});
  EXPECT_TRUE(there.tolist<float>() == values);
  const Tensor corner = there.slice(0, 0, 2).t();
  EXPECT_EQ(corner.cpu().device(), Device());
  EXPECT_THAT(corner.cpu().cuda().to(DType::kFloat16).tolist<int>(),
              ElementsAre(0, 4, 1, 5, 2, 6, 3, 7));
  const Tensor here = arange(kUnnamed, {2});
  EXPECT_THAT(corner.copy_(here).add_(here).tolist<int>(), ElementsAre(0, 2, 0, 2, 0, 2, 0, 2));
  EXPECT_THAT(here.add_(corner[0]).tolist<int>(), ElementsAre(0, 3));
  for (const Tensor& derived :
       {corner.clone(), here + corner, cat({corner, corner}), store.put(kUnnamed, corner)})
    EXPECT_EQ(derived.device(), there.device());
  EXPECT_TRUE(there.cuda().shares_storage(there));
}

TEST_P(Gpu, CopiesCrossGpus) {
  if (store.status().gpus.size() < 2) GTEST_SKIP() << "there is only one GPU";
  const Caller caller;
  const StreamScope scope(caller.new_stream());  // Of the first GPU alone.
  const Tensor first = integers(kUnnamed, {2, 3}, 4);
  const Tensor second = first.t().to(Device("cuda:1")).add_(first.t());
  EXPECT_EQ(second.device(), Device("cuda:1"));
  EXPECT_THAT(first.t().copy_(second).tolist<int>(), Each(8));
}

TEST_P(Gpu, TheCallersOwnMemoryIsAnOperand) {
  const Caller caller;
  std::byte* const own = caller.new_memory(8);
  caller.copy_later(own, integers("seed", {2}, 5), caller.new_stream());
  ArrayView array(own, DType::kInt32, {2});
  array.is_cuda = true;
  EXPECT_THAT(store.put("x", array).add_(array).tolist<int>(), Each(10));
  EXPECT_EQ(store.open("x").device(), Device("cuda"));
  const std::vector<int> on_host(2);
  array.data = on_host.data();
  EXPECT_ERROR(kInvalidArgument, "not in a GPU's memory", store.put("y", array));
}

TEST_P(Gpu, ABundleIsOneAllocationWithItsTies) {
  const Tensor source = store.put(kUnnamed, counting(6), {.device = "cuda"});
  store.publish("m", {{"all", source}, {"tail", source.slice(0, 4)}, {"other", source.clone()}});
  const Bundle old = store.bundle("m");
  EXPECT_TRUE(old["all"].shares_storage(old["tail"]));
  EXPECT_EQ(elsewhere("m:tail"), "[4.0, 5.0]");
  const std::vector<float> on_host = {9};
  EXPECT_ERROR(kInvalidArgument, "on cuda:0 and cpu",
               store.publish("m", {{"a", source}, {"b", on_host}}));
  const std::uint64_t before = used_bytes();
  store.publish("m", {{"a", source}, {"b", on_host}},
                {.device = "cuda", .dtype = DType::kBFloat16});
  EXPECT_EQ(used_bytes() - before, 2 * kMiB);
  EXPECT_EQ(elsewhere("m:b"), "[9.0]");
  EXPECT_TRUE(old.stale());
  EXPECT_THAT(old["tail"].tolist<int>(), ElementsAre(4, 5));
}

TEST_P(Gpu, FilesLoadOntoItAndSaveFromIt) {
  const TemporaryFolder folder;
  const std::vector<float> values = counting(10 * kMiB);
  store.publish("m", {{"big", values}, {"small", ArrayView(values.data(), DType::kFloat32, {2})}},
                {.device = "cuda"});
  for (const std::string extension : {".safetensors", ".npz", ".h5"}) {
    store.save("m", folder / ("m" + extension));
    EXPECT_EQ(tensorctl({"load", "n", folder / ("m" + extension), "--device", "cuda"}).err, "");
    EXPECT_EQ(store.open("n:big").device(), Device("cuda"));
    EXPECT_TRUE(store.open("n:big").tolist<float>() == values) << extension;
  }
  // The same bytes, in Fortran's order.
  store.put("t", ArrayView(values.data(), DType::kFloat32, {2, 3}), {.device = "cuda"});
  store.save("t", folder / "t.npy");
  std::string file = read_file(folder / "t.npy");
  write_file(folder / "t.npy", file.replace(file.find("False"), 5, "True "));
  store.load("t", folder / "t.npy", {.device = "cuda", .dtype = DType::kInt8});
  EXPECT_EQ(elsewhere("t"), "[[0, 2, 4],\n [1, 3, 5]]");
}

TEST_P(Gpu, TensorctlCreatesAndChanges) {
  EXPECT_EQ(tensorctl({"create", "x", "--shape", "2", "--device", "cuda", "--cuda-sharing", "ipc",
                       "--fill", "2"})
                .err,
            "");
  EXPECT_EQ(tensorctl({"op", "x", "mul_", "@x"}).err, "");
  EXPECT_EQ(elsewhere("x"), "[4.0, 4.0]");
  EXPECT_THAT(tensorctl({"info", "x"}).out, HasSubstr("cuda:0"));
  EXPECT_THAT(tensorctl({"ls"}).out, HasSubstr(store.status().gpus[0].uuid));
  EXPECT_EQ(tensorctl({"create", "y", "--shape", "2", "--cuda-sharing", "fast"}).status, 2);
}

TEST_P(Gpu, AWriterKilledAmidItsWorkTearsAfterTheGrace) {
  const Tensor x = integers("x");
  Child writer = worker([](const Store& s) {
    const Caller caller;
    const Tensor unnamed = s.create(kUnnamed, {4 * kMiB}, DType::kInt32, {.device = "cuda"});
    const Guard guard = s.open("x").write();
    caller.fill_later(s.open("x"), 1, caller.new_stream());
    s.create("ready", {});
    sleep_forever();
  });
  store.open("ready", {.timeout = 120s});
  EXPECT_ERROR(kTimeout, "held for writing", x.read(1ms));
  writer.kill();
  const auto killed = std::chrono::steady_clock::now();
  EXPECT_ERROR(kTorn, "is torn", x.add_(1));
  EXPECT_GE(std::chrono::steady_clock::now() - killed, 50ms);
  x.fill_(3);
  EXPECT_TRUE(eventually([&] { return used_bytes() == 2 * kMiB; }));
  EXPECT_EQ(elsewhere("x"), "[3, 3]");
}

TEST_P(Gpu, AForkedChildIsToldAndHarmsNothing) {
  Tensor x = integers("x", {2}, 1);
  Guard guard = x.write();
  Child child([&] {
    constexpr std::string_view kReason = "forked after its parent used CUDA";
    require(throws([&] { x.read(kNoWait).release(); }, ErrorCode::kUnsupported, kReason));
    require(throws([&] { x.data_ptr(); }, ErrorCode::kUnsupported, kReason));
    require(throws([&] { store.open("x"); }, ErrorCode::kUnsupported, kReason));
    require(store.create("cpu", {}).add_(2).item<int>() == 2);
    guard.release();
    x = Tensor();
  });
  EXPECT_EQ(child.wait(), 0);
  EXPECT_THAT(x.add_(1).tolist<int>(), Each(2));
}

TEST_P(Gpu, AVirtualMemoryHandleCrossesNamespaces) {
  const std::vector<std::string> apart = {"unshare",      "--pid",  "--ipc",
                                          "--mount-proc", "--fork", "--kill-child"};
  if (run({"unshare", "--pid", "--ipc", "--mount-proc", "--fork", "true"}).status != 0)
    GTEST_SKIP() << "unshare is not permitted";
  const Tensor x =
      store.create("x", {}, DType::kInt32, {.device = "cuda", .cuda_sharing = CudaSharing::kVmm});
  EXPECT_EQ(worker([](const Store& s) { s.open("x").add_(5); }, apart).wait(), 0);
  EXPECT_EQ(x.item<int>(), 5);
}

TEST_P(Gpu, ARestartWithoutSystemdReportsItLost) {
  std::optional<Tensor> held = integers("x", {2}, 1);
  store.publish("m", {{"a", *held}});
  if (GetParam() == "ipc") held.reset();
  daemon.kill();
  if (held) {
    EXPECT_THAT(held->add_(1).tolist<int>(), Each(2));
  }
  daemon.start();
  EXPECT_THAT(daemon.log(), HasSubstr("\"x\" was on a GPU, and is lost"));
  EXPECT_ERROR(kUnavailable, "was lost when the daemon stopped", store.open("x"));
  EXPECT_TRUE(store.list("x").at(0).lost);
  EXPECT_EQ(used_bytes(), 0);
  store.remove("x");
  EXPECT_EQ(store.get_or_publish("m",
                                 [&] {
                                   store.publish("m", {{"b", integers("x")}});
                                 })
                .begin()
                ->first,
            "b");
}

// Plays systemd's part: keeps the descriptors that it is sent, and passes them to the next daemon.
// It does without os/, which would link a second Interrupter that the library never asks.
class FdStore {
 public:
  FdStore() {
    sockaddr_un address{AF_UNIX, {}};
    path_.copy(address.sun_path, sizeof address.sun_path - 1);
    require(bind(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  }
  FdStore(const FdStore&) = delete;
  FdStore& operator=(const FdStore&) = delete;
  ~FdStore() {
    close(socket_);
    for (const auto& [name, fd] : kept_) close(fd);
  }

  std::size_t count() {
    while (true) {
      std::array<char, 256> text{};
      alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
      iovec part{text.data(), text.size() - 1};
      msghdr packet{nullptr, 0, &part, 1, control.data(), control.size(), 0};
      if (recvmsg(socket_, &packet, MSG_DONTWAIT) <= 0) return kept_.size();
      const std::string message = text.data();
      const std::string name = message.substr(message.rfind('=') + 1);
      if (message.starts_with("FDSTOREREMOVE=1\n") && kept_.contains(name))
        close(kept_.extract(name).mapped());
      if (!message.starts_with("FDSTORE=1\n")) continue;
      int sent = -1;
      std::memcpy(&sent, control.data() + CMSG_LEN(0), sizeof sent);
      kept_[name] = fcntl(sent, F_DUPFD_CLOEXEC, 500);
      close(sent);
    }
  }

  void start(Daemon& daemon) {
    count();
    daemon.start([this] {
      std::string names;
      for (int next = 3; const auto& [name, fd] : kept_) {
        dup2(fd, next++);
        names += (names.empty() ? "" : ":") + name;
      }
      // NOLINTBEGIN(concurrency-mt-unsafe): in a forked child
      setenv("NOTIFY_SOCKET", path_.c_str(), 1);
      setenv("LISTEN_PID", std::to_string(getpid()).c_str(), 1);
      setenv("LISTEN_FDS", std::to_string(kept_.size()).c_str(), 1);
      setenv("LISTEN_FDNAMES", names.c_str(), 1);
      // NOLINTEND(concurrency-mt-unsafe)
    });
  }

 private:
  TemporaryFolder folder_;
  std::string path_ = folder_ / "notify";
  int socket_ = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  std::map<std::string, int> kept_;
};

TEST_P(Gpu, SystemdKeepsVirtualMemoryAcrossARestart) {
  FdStore systemd;
  daemon.kill();
  systemd.start(daemon);
  store.create("kept", {2}, DType::kInt32, {"cuda", 7, false, CudaSharing::kVmm});
  store.create("lost", {2}, DType::kInt32, {"cuda", 7, false, CudaSharing::kIpc});
  for (const bool cleanly : {false, true}) {
    cleanly ? void(daemon.terminate()) : daemon.kill();
    systemd.start(daemon);
    EXPECT_EQ(elsewhere("kept"), "[7, 7]");
    EXPECT_THAT(elsewhere("lost"), HasSubstr("was lost"));
    EXPECT_EQ(used_bytes(), 2 * kMiB);
  }
  store.remove("kept");
  EXPECT_TRUE(eventually([&] { return used_bytes() == 0 && systemd.count() == 0; }));

  store.create("purged", {2}, DType::kInt32, {"cuda", 7, false, CudaSharing::kVmm});
  EXPECT_EQ(systemd.count(), 1);
  store.shutdown(true);
  EXPECT_TRUE(eventually([&] { return systemd.count() == 0; }));
}

}  // namespace
}  // namespace tensord::test
