#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "client/tensor/tensor_ops.h"
#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using Json = nlohmann::json;
using Words = std::vector<std::string>;

class Tensorctl : public StoreTest {
 protected:
  Output attempt(Words words) const {
    words.insert(words.begin(), {program("tensorctl"), "--socket", daemon.socket()});
    return run(words);
  }

  std::string text(const Words& words) const {
    const Output output = attempt(words);
    EXPECT_EQ(output.status, 0);
    EXPECT_EQ(output.err, "");
    return output.out;
  }

  Json json(Words words) const {
    words.emplace_back("--json");
    return Json::parse(text(words));
  }

  void expect_failure(const Words& words, int status, const std::string& cause) const {
    const Output output = attempt(words);
    EXPECT_EQ(output.status, status) << output.err;
    EXPECT_EQ(output.out, "");
    EXPECT_THAT(output.err, HasSubstr(cause));
    EXPECT_EQ(output.err.find('\n'), output.err.size() - 1) << output.err;
  }
};

TEST_F(Tensorctl, CreatesChangesAndPrints) {
  EXPECT_EQ(text({"create", "w", "--shape", "2,3", "--fill", "-1"}), "");
  text({"create", "row", "--shape", "[3]", "--dtype", "half", "--fill", "2"});
  text({"op", "w", "add_", "-1.5"});
  text({"op", "w", "add_", "@row", "alpha=2", "--slice", "1"});
  text({"op", "w", "clamp_", "max=0.1"});
  text({"op", "w", "fill_", "value=-inf", "--slice", "0,::2"});
  EXPECT_EQ(text({"cat", "w"}), "[[-inf, -2.5, -inf],\n [0.1, 0.1, 0.1]]\n");
  const Json printed = json({"cat", "w", "--slice", ":,0"});
  EXPECT_EQ(printed["data"], Json({"-Infinity", 0.1F}));
  EXPECT_EQ(printed["version"], 4);
  EXPECT_EQ(text({"ls"}),
            "NAME  KIND    SIZE  DTYPE    SHAPE   MEMBER COUNT\n"
            "row   tensor  6 B   float16  [3]     -\n"
            "w     tensor  24 B  float32  [2, 3]  -\n");
  EXPECT_EQ(json({"ls", "r"}).size(), 1);
  EXPECT_EQ(json({"info", "w"})["strides"], Json({3, 1}));
  EXPECT_EQ(json({"status"})["tensor_count"], 2);
  text({"rm", "w", "row"});
  EXPECT_EQ(json({"ls"}), Json::array());
}

TEST_F(Tensorctl, ListsAndRemovesByPrefix) {
  for (const char* name : {"job/a b", "job/é", "jobs", "[x,y]/1", "z"}) store.create(name, {1});
  store.channel("job/queue", {1}, DType::kInt8);
  EXPECT_EQ(text({"ls", "-q", "job/"}), "job/a b\njob/queue\njob/é\n");
  EXPECT_EQ(text({"ls", "--quiet", "none"}), "");
  EXPECT_EQ(json({"ls", "-q", "z"}), Json({"z"}));
  expect_failure({"rm", "z", "--prefix", ""}, 2, "--prefix is empty");
  expect_failure({"rm"}, 2, "give a NAME");
  EXPECT_EQ(json({"rm", "--prefix", "job/", "z", "--prefix=[x,y]", "--prefix", "none"})["removed"],
            Json({"z", "job/a b", "job/queue", "job/é", "[x,y]/1"}));
  EXPECT_EQ(text({"ls", "-q"}), "jobs\n");
}

TEST_F(Tensorctl, EveryOpDoesWhatItsMethodDoes) {
  const Tensor a = arange("a", {4}).add_(2);
  const Tensor mask = store.put("mask", std::array{true, false, false, true});
  const std::vector<std::int64_t> index = {3, 0, 0, 1};
  const Tensor ours = store.create("t", {4});
  std::set<std::string> tried;
  const auto check = [&](Words words, const Tensor& expected) {
    tried.insert(words[0]);
    ours.copy_(std::array{1.5, 0.25, 4.0, 7.0});
    if (words[0] == "abs_" || words[0] == "relu_") ours.sub_(2);
    words.insert(words.begin(), {"op", "t"});
    text(words);
    EXPECT_EQ(ours.tolist<float>(), expected.tolist<float>()) << words[2];
  };
  const auto t = [&] { return store.create(kUnnamed, {4}).copy_(std::array{1.5, 0.25, 4.0, 7.0}); };
  check({"fill_", "3"}, t().fill_(3));
  check({"zero_"}, t().zero_());
  check({"copy_", "src=@a"}, a);
  check({"add_", "@a", "3"}, t().add_(a, 3));
  check({"sub_", "alpha=3", "other=+2"}, t().sub_(2, 3));
  check({"mul_", "@a"}, t().mul_(a));
  check({"div_", "@a"}, t().div_(a));
  check({"div_", "-2", "floor"}, t().div_(-2, Rounding::kFloor));
  check({"div_", "-2", "rounding_mode=trunc"}, t().div_(-2, Rounding::kTrunc));
  check({"pow_", "2"}, t().pow_(2));
  check({"neg_"}, t().neg_());
  check({"abs_"}, t().sub_(2).abs_());
  check({"sqrt_"}, t().sqrt_());
  check({"exp_"}, t().exp_());
  check({"log_"}, t().log_());
  check({"relu_"}, t().sub_(2).relu_());
  check({"clamp_", "1"}, t().clamp_(1));
  check({"clamp_", "none", "@a"}, t().clamp_(std::nullopt, a));
  check({"lerp_", "@a", "0.25"}, t().lerp_(a, 0.25));
  check({"addcmul_", "@a", "2", "value=3"}, t().addcmul_(a, 2, 3));
  check({"addcdiv_", "@a", "2"}, t().addcdiv_(a, 2));
  check({"masked_fill_", "@mask", "9"}, t().masked_fill_(mask, 9));
  check({"index_add_", "0", "3,0,0,1", "@a", "2"}, t().index_add_(0, index, a, 2));
  check({"index_copy_", "-1", "3,0,0,1", "@a"}, t().index_copy_(0, index, a));
  check({"uniform_", "seed=5"}, t().uniform_(0, 1, 5));
  check({"normal_", "2", "3", "5"}, t().normal_(2, 3, 5));
  check({"clear_torn"}, t());
  for (const ops::Op& op : internal::all_ops())
    EXPECT_EQ(tried.count(std::string(op.name)), 1) << op.name;
}

TEST_F(Tensorctl, ListsAndInspectsAChannel) {
  store.channel("c", {{"x", {2}, DType::kInt8}}, {3, Overflow::kDropOldest}).send().commit();
  EXPECT_EQ(json({"ls"})[0]["kind"], "channel");
  EXPECT_EQ(json({"info", "c"}), Json::parse(R"({"name": "c", "kind": "channel", "slots": 3,
    "overflow": "drop_oldest", "pending": 1, "filling": 0, "held": 0, "sent": 1, "dropped": 0,
    "broadcast": false, "capacity_bytes": null, "senders": 1, "subscribers": null,
    "closed": false, "fields": [{"key": "x", "dtype": "int8", "shape": [2]}]})"));
  EXPECT_THAT(text({"info", "c"}), testing::ContainsRegex("pending +1"));
  const Subscription mine = store.channel("b", FreeForm(kMiB), {.broadcast = true}).subscribe();
  EXPECT_THAT(text({"info", "b"}),
              testing::ContainsRegex("broadcast +yes\ncapacity +1.0 MiB.*subscribers +1"));
  expect_failure({"cat", "c"}, 1, "it is a channel");
}

TEST_F(Tensorctl, PrintsEveryKindOfValueExactly) {
  const auto shown = [&](const std::string& dtype, const std::string& value) {
    text({"create", dtype, "--shape", "[]", "--dtype", dtype, "--fill=" + value});
    return text({"cat", dtype}) + json({"cat", dtype})["data"].dump();
  };
  EXPECT_EQ(shown("uint64", "18446744073709551615"), "18446744073709551615\n18446744073709551615");
  EXPECT_EQ(shown("int8", "-128"), "-128\n-128");
  EXPECT_EQ(shown("bool", "true"), "true\ntrue");
  EXPECT_EQ(shown("complex64", "1e-1-2j"), "0.1-2.0j\n[0.10000000149011612,-2.0]");
  EXPECT_EQ(shown("bfloat16", "nan"), "nan\n\"NaN\"");
}

TEST_F(Tensorctl, TakesNamesVerbatim) {
  for (const char* name : {"[a,b]", "a", "ls", "x=1"}) store.create(name, {}).fill_(2);
  text({"op", "ls", "mul_", "@x=1"});
  EXPECT_EQ(text({"cat", "ls"}), "4.0\n");
  text({"rm", "[a,b]", "ls", "x=1"});
  EXPECT_EQ(store.list().size(), 1);
}

TEST_F(Tensorctl, FailsWithOneLineAndTheRightStatus) {
  const Tensor w = store.create("w", {2}, DType::kInt32);
  expect_failure({}, 2, "a command is needed");
  expect_failure({"frobnicate"}, 2, "frobnicate");
  expect_failure({"create", "x"}, 2, "--shape");
  expect_failure({"create", "x", "--shape", "2,,3"}, 2, "not a shape");
  expect_failure({"create", "x", "--shape", "2", "--dtype", "float33"}, 2, "unknown dtype");
  expect_failure({"op", "w", "frob_"}, 2, "no op");
  expect_failure({"op", "w", "add_"}, 2, "other is missing");
  expect_failure({"op", "w", "add_", "one"}, 2, "not a number");
  expect_failure({"op", "w", "add_", "1", "beta=2"}, 2, "no parameter");
  expect_failure({"op", "w", "add_", "1", "other=2"}, 2, "other is given twice");
  expect_failure({"op", "w", "add_", "1", "2", "3"}, 2, "the form is: add_ other alpha=1");
  expect_failure({"op", "w", "normal_", "1j"}, 2, "not a real number");
  expect_failure({"op", "w", "masked_fill_", "1", "1"}, 1, "the mask must be a tensor");
  expect_failure({"op", "w", "add_", "0.5"}, 1, "cannot be stored");
  expect_failure({"--json", "info", "a\nb"}, 1, "control character");
  expect_failure({"cat", "w", "--slice", "2"}, 1, "out of range");
  tear(w);
  expect_failure({"cat", "w"}, 1, "torn");
  EXPECT_EQ(text({"cat", "w", "--allow-torn"}), "[0, 0]\n");
  text({"op", "w", "clear_torn"});
  expect_failure({"rm", "p", "w", "q"}, 1, "\"q\"");
  EXPECT_TRUE(store.list().empty());
  text({"shutdown"});
  EXPECT_EQ(daemon.process().wait(), 0);
  expect_failure({"status"}, 1, "no daemon answers");
}

TEST_F(Tensorctl, WatchPrintsALineForEachChange) {
  const TemporaryFolder folder;
  const Child watcher([&] {
    dup2(creat((folder / "out").c_str(), 0600), STDOUT_FILENO);
    exec({program("tensorctl"), "--socket", daemon.socket(), "--json", "watch", "m"});
  });
  ASSERT_TRUE(eventually([&] {
    return store.put("m", 1, {.overwrite = true}).defined() && !read_file(folder / "out").empty();
  }));
  store.remove("m");
  const std::uint64_t version = store.publish("m", {});
  const std::string last =
      R"({"event":"published","name":"m","version":)" + std::to_string(version) + "}\n";
  ASSERT_TRUE(eventually([&] { return read_file(folder / "out").ends_with(last); }));
  EXPECT_THAT(read_file(folder / "out"), HasSubstr(R"({"event":"deleted","name":"m")"));
}

// Stops tensorctl with each of the signals that it can catch.
class GentleStop : public Tensorctl, public testing::WithParamInterface<int> {
 protected:
  Child start(Words words, void (*disposition)(int) = SIG_DFL) const {
    words.insert(words.begin(),
                 {"env", "TENSORD_NUM_THREADS=1", "TENSORD_PYTHON=" + (folder / "python"),
                  program("tensorctl"), "--socket", daemon.socket()});
    return Child([&] {
      std::signal(GetParam(), disposition);
      exec(words);
    });
  }

  // It catches the signals only for the call that takes the lock.
  static bool is_waiting(const Child& child) {
    const std::string status = read_file("/proc/" + std::to_string(child.pid()) + "/status");
    const auto caught = std::stoull(status.substr(status.find("SigCgt:") + 7), nullptr, 16);
    return (caught & (1U << (SIGINT - 1) | 1U << (SIGTERM - 1))) != 0 && child.is_asleep();
  }

  static void expect_death(Child& child) {
    kill(child.pid(), GetParam());
    child.resume();
    ASSERT_TRUE(eventually([&] { return child.has_ended(); }));
    EXPECT_EQ(child.wait(), -GetParam());
  }

  // Signals the command while it is frozen at a moment when `is_halfway` holds. A run that gets
  // past that moment first is repeated.
  void stop_halfway(const Words& words, const std::function<void()>& prepare,
                    const std::function<bool()>& is_halfway) const {
    for (int attempt = 0; attempt < 100; ++attempt) {
      prepare();
      Child child = start(words);
      while (!child.has_ended() && !is_halfway()) std::this_thread::sleep_for(100us);
      kill(child.pid(), SIGSTOP);
      siginfo_t state{};
      waitid(P_PID, static_cast<id_t>(child.pid()), &state, WSTOPPED | WEXITED | WNOWAIT);
      if (state.si_code == CLD_STOPPED && is_halfway()) return expect_death(child);
    }
    FAIL() << "it was never caught halfway";
  }

  Words files() const {
    Words names;
    for (const auto& entry : std::filesystem::directory_iterator(folder.path()))
      names.push_back(entry.path().filename());
    return names;
  }

  const TemporaryFolder folder;
};

INSTANTIATE_TEST_SUITE_P(Tensorctl, GentleStop, testing::Values(SIGINT, SIGTERM, SIGHUP));

TEST_P(GentleStop, AnOpThatHasBegunFinishes) {
  const Tensor t = store.create("t", {4 * kMiB});
  const std::span<const float> values = t.span<float>();
  std::uint64_t version = 0;
  stop_halfway(
      {"op", "t", "pow_", "1.5"}, [&] { version = t.fill_(4).version(); },
      [&] { return values.front() != 4 && values.back() == 4; });
  EXPECT_NO_THROW(t.read(kNoWait).release());
  EXPECT_EQ(t.version(), version + 1);
  EXPECT_EQ(std::count(values.begin(), values.end(), values.front()), 4 * kMiB);
}

TEST_P(GentleStop, AWaitForALockEndsAndChangesNothing) {
  const Tensor t = store.create("t", {2});
  const Tensor other = store.create("other", {2}).fill_(1);
  Child reader = holder([&] { return t.read(); });
  Child op = start({"op", "t", "add_", "1"});
  ASSERT_TRUE(eventually([&] { return is_waiting(op); }));
  expect_death(op);
  EXPECT_EQ(t.version(), 0);
  EXPECT_THAT(t.tolist<float>(), ElementsAre(0, 0));

  const Child writer = holder([&] { return other.write(); });
  Child save = start({"save", "other", folder / "out.h5"});
  ASSERT_TRUE(eventually([&] { return save.is_asleep(); }));
  expect_death(save);
  EXPECT_THAT(files(), ElementsAre());
}

TEST_P(GentleStop, AnIgnoredSignalStaysIgnored) {
  const Tensor t = store.create("t", {});
  Child reader = holder([&] { return t.read(); });
  Child op = start({"op", "t", "add_", "1"}, SIG_IGN);
  ASSERT_TRUE(eventually([&] { return is_waiting(op); }));
  kill(op.pid(), GetParam());
  reader.kill();
  EXPECT_EQ(op.wait(), 0);
  EXPECT_EQ(t.item<float>(), 1);
}

TEST_P(GentleStop, ASaveLeavesNoPartialFile) {
  store.create("t", {4 * kMiB}).fill_(1);
  const std::string path = folder / "out.H5";
  stop_halfway(
      {"save", "t", path},
      [&] {
        for (const std::string& file : files()) std::filesystem::remove(folder / file);
      },
      [&] { return !store.locks().held.empty(); });
  EXPECT_THAT(files(), ElementsAre());
}

TEST_P(GentleStop, ThePythonHelperEndsFirst) {
  write_file(folder / "python", "#!/bin/sh\necho $$ >\"$0.pid\"\nexec sleep 1000\n");
  std::filesystem::permissions(folder / "python", std::filesystem::perms::owner_all);
  Child save = start({"save", "t", folder / "out.pt"});
  ASSERT_TRUE(eventually([&] { return read_file(folder / "python.pid").ends_with('\n'); }));
  expect_death(save);
  EXPECT_FALSE(std::filesystem::exists(
      "/proc/" + std::to_string(std::stoi(read_file(folder / "python.pid")))));
}

TEST_F(Tensorctl, EveryCommandHasHelp) {
  for (const char* command : {"ls", "info", "cat", "create", "op", "load", "save", "rm", "status",
                              "watch", "shutdown", "versions", "rollback", "flush"}) {
    EXPECT_THAT(text({"--help"}), HasSubstr(std::string("\n  ") + command + " "));
    EXPECT_THAT(text({command, "--help"}), HasSubstr(std::string("Usage: tensorctl ") + command));
  }
}

TEST_F(Tensorctl, TwoUnrelatedProgramsUpdateALoadedCheckpoint) {
  const TemporaryFolder folder;
  ASSERT_EQ(run({program("make_checkpoint"), folder / "in"}).status, 0);
  EXPECT_THAT(text({"load", "model", folder / "in"}), HasSubstr("4 tensors"));
  std::vector<float> expected = store.open("model:hidden.bias").tolist<float>();
  for (float& value : expected) {
    for (int step = 0; step < 2000; ++step) value += 0.125F;
  }
  const auto update = [&] {
    require(run({"env", "TENSORD_SOCKET=" + daemon.socket(), program("update_weights"),
                 "model:hidden.bias", "1000", "0.125"})
                .status == 0);
  };
  Child a(update);
  Child b(update);
  EXPECT_EQ(a.wait() | b.wait(), 0);
  EXPECT_EQ(json({"cat", "model:hidden.bias"})["data"], Json(expected));
  EXPECT_EQ(json({"info", "model"})["members"][0]["version"], 2000);
  text({"save", "model", folder / "out"});
  EXPECT_EQ(json({"load", "copy", folder / "out"})["member_count"], 4);
  EXPECT_EQ(store.open("copy:hidden.bias").tolist<float>(), expected);
}

}  // namespace
}  // namespace tensord::test
