#include "tests/chaos/workers.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <random>
#include <thread>

#include "tests/chaos/appender.h"
#include "tests/chaos/broadcaster.h"
#include "tests/support/process.h"

namespace tensord::chaos {
namespace {

using namespace std::literals;
using test::require;

constexpr std::int64_t kLarge = 300'000;  // A segment of its own, that can be recycled.

// Enough members that reading every second one takes a scattered record.
constexpr int kFillers = 80;

constexpr int kBatchNames = 6;

constexpr std::int64_t kAccounts = 100'000;  // Enough for tiles and threads.

// Some share pages with their neighbours, and some do not.
constexpr std::array<std::int64_t, 4> kSmallSizes = {1, 100, 512, 3000};

volatile std::sig_atomic_t is_told_to_stop = 0;

// How a C++ program stops gently: its handler sets a flag, and its next wait throws.
struct OnSignal : Interrupter {
  bool should_stop() noexcept override { return is_told_to_stop != 0; }
};

// For the faults that planted_faults.cc cannot make.
bool is_planted(std::string_view fault) {
  const char* const planted = secure_getenv("TENSORD_TEST_PLANT");
  return planted != nullptr && planted == fault;
}

std::int64_t uniform_value(std::span<const std::int64_t> values, const char* complaint) {
  require(std::count(values.begin(), values.end(), values[0]) == std::ssize(values), complaint);
  return values[0];
}

// Nothing if `action` throws that error.
template <typename Action>
auto unless(ErrorCode code, const Action& action) -> std::optional<decltype(action())> {
  try {
    return action();
  } catch (const Error& error) {
    if (error.code() != code) throw;
    return std::nullopt;
  }
}

class Worker {
 public:
  Worker(const Store& store, Model& model, std::size_t place, Life life, std::uint64_t seed)
      : store_(store),
        model_(model),
        place_(place),
        life_(life),
        random_(seed),
        appender_(store, model, seed + 1),
        broadcaster_(store, model, place, life, seed + 2) {}

  void step(Role role) {
    switch (role) {
      case Role::kWriter: return write(pick(kCounters.size()));
      case Role::kReader: return read(pick(kCounters.size()));
      case Role::kForker: return fork_under_a_lock();
      case Role::kPublisher: return publish();
      case Role::kSubscriber: return subscribe();
      case Role::kOwner: return change_own_name();
      case Role::kSender: return send();
      case Role::kReceiver: return consume(channel().receive());
      case Role::kBatcher: return pick(2) == 0 ? put_batch() : open_batch();
      case Role::kHoarder: return pick(16) == 0 ? hoard_beside_a_child() : hoard();
      case Role::kBanker: return pick(4) == 0 ? audit() : transfer();
      case Role::kAppender:
        return pick(4) == 0 ? check_tables() : appender_.append(is_planted("AnAppendGoesRowByRow"));
      case Role::kBroadcaster: return broadcaster_.send();
      case Role::kListener: return broadcaster_.listen(is_planted("ASubscriberComesAndGoes"));
      case Role::kPython: break;
    }
  }

  // Alone, with its neighbour, or with many others, and through any mix of mappings.
  void read(std::size_t index) {
    std::vector<std::size_t> indices = {index};
    if (pick(2) == 0) indices.push_back(index ^ 1);
    std::vector<Tensor> tensors;
    for (int filler = 1, end = pick(8) == 0 ? kFillers : 0; filler < end; filler += 2)
      tensors.push_back(state()[std::to_string(filler)]);
    for (const std::size_t each : indices) tensors.push_back(open_to_read(each));
    const auto guard = unless(ErrorCode::kTorn, [&] {
      return tensors.size() == 1 ? tensors[0].read() : lock(tensors, {});
    });
    if (!guard) return;
    for (const std::size_t each : indices) {
      model_.counters[each].readers[place_] = life_;
      require(is_gone(model_.counters[each].writer), "a reader got in beside a writer");
      checked_value(each);
    }
    linger();
    for (const std::size_t each : indices) {
      require(is_gone(model_.counters[each].writer), "a writer got in beside a reader");
      model_.counters[each].readers[place_] = 0;
    }
  }

  void write(
      std::size_t index, const std::function<void()>& meanwhile = [] {}) {
    Model::Counter& counter = model_.counters[index];
    const Tensor& tensor = open(index);
    auto guard = unless(ErrorCode::kTorn, [&] {
      return pick(4) == 0 ? lock({open_to_read(index ^ 1)}, {tensor}) : tensor.write();
    });
    const bool repairs = !guard;
    if (repairs) guard = tensor.write({.repair = true});
    require(is_gone(counter.writer.exchange(life_)), "two writers got in");
    for (const std::atomic<Life>& reader : counter.readers)
      require(is_gone(reader), "a writer got in beside a reader");

    const std::span<std::int64_t> values = tensor.span<std::int64_t>();
    const std::int64_t next =
        1 + (repairs ? *std::max_element(values.begin(), values.end()) : checked_value(index));
    const std::uint64_t version = tensor.version() + 1;
    std::fill_n(values.begin(), values.size() / 2, next);
    meanwhile();
    linger();
    tensor.slice(0, tensor.numel() / 2).fill_(next);
    require(counter.writer.exchange(0) == life_, "a living writer lost its lock");
    guard->release();
    raise_to(counter.value, next);
    raise_to(counter.version, version);
    model_.repairs += repairs ? 1 : 0;
  }

  void subscribe() {
    const std::uint64_t acknowledged = model_.published;
    const Bundle bundle = store_.bundle("model");
    require(bundle.version() >= acknowledged, "an acknowledged publication was lost");
    // The last one is still held, however many have come and gone since.
    for (const Bundle& held : {bundle, last_bundle_.value_or(bundle)}) {
      for (const auto& [key, member] : held) {
        const std::int64_t stamp =
            uniform_value(member.span<const std::int64_t>(), "a bundle is not whole");
        require(std::to_string(stamp) == held.metadata().at("stamp"),
                "a bundle's bytes changed under its reader");
      }
    }
    if (pick(8) == 0) last_bundle_ = bundle;
  }

  void publish() {
    const auto stamp = static_cast<std::int64_t>(random_() >> 1);
    const std::int64_t size = pick(2) == 0 ? kLarge : 100;
    StagedBundle staged =
        store_.stage("model", {{"a", {size}, DType::kInt64}, {"b", {7}, DType::kInt64}},
                     {.metadata = {{"stamp", std::to_string(stamp)}}});
    require(uniform_value(staged["a"].span<const std::int64_t>(), "new memory is not zeros") == 0,
            "new memory is not zeros");
    for (const auto& [key, member] : staged.members()) member.fill_(stamp);
    const std::uint64_t acknowledged = model_.published;
    const std::uint64_t version = staged.commit();
    require(version > acknowledged, "a version did not rise");
    raise_to(model_.published, version);
  }

  // Nobody else changes this name, so no call may fail, as one that was applied twice would.
  void change_own_name() {
    if (model_.last_owner != life_) {
      owned_value(model_.last_owner);
      model_.last_owner = life_;
      for (const Entry& entry : store_.list("own/"))
        unless(ErrorCode::kNotFound, [&] { return store_.remove(entry.name), true; });
    }
    const std::string name = name_of(life_);
    Model::Owned& owned = model_.owned.at(life_);
    const std::int64_t next =
        owned_value(life_) != 0 ? 0 : static_cast<std::int64_t>(random_() >> 1 | 1);
    const std::int64_t size = pick(2) == 0 ? kLarge : 10;
    owned.next = next;
    if (next == 0) {
      store_.remove(name);
    } else if (pick(2) == 0) {
      store_.create(name, {size}, DType::kInt64, {.fill = next});
    } else {
      store_.put(name, std::vector(size, next));
    }
    owned.value = next;
  }

  void put_batch() {
    const std::int64_t number = ++model_.batches;
    std::array<std::vector<std::int64_t>, kBatchNames> values;
    std::vector<std::pair<std::string, Operand>> sources;
    for (const std::string& name : batch_names()) {
      std::vector<std::int64_t>& each = values.at(sources.size());
      each.assign(pick(32) == 0 ? kLarge : small_size(), number);
      sources.emplace_back(name, each);
    }
    if (number > 1 && pick(8) == 0) {
      sources[0].first = "refused";  // The other names are taken.
      require(!unless(ErrorCode::kAlreadyExists, [&] { return store_.put_many(sources); }) &&
                  store_.list("refused").empty(),
              "a batch was refused only in part");
      return;
    }
    if (is_planted("ABatchGoesOneByOne")) {
      for (const auto& [name, source] : sources) store_.put(name, source, {.overwrite = true});
    } else {
      store_.put_many(sources, {.overwrite = true});
    }
    model_.batch_ended_at.at(number) = model_.batches.load();
    raise_to(model_.acknowledged_batch, number);
  }

  void open_batch() {
    const std::int64_t acknowledged = model_.acknowledged_batch;
    const std::vector<Tensor> tensors = store_.open_many(batch_names(), {.readonly = pick(2) == 0});
    linger();
    std::vector<std::int64_t> numbers;
    numbers.reserve(tensors.size());
    for (const Tensor& tensor : tensors)
      numbers.push_back(uniform_value(tensor.span<const std::int64_t>(), "a tensor is not whole"));
    const std::int64_t number = uniform_value(numbers, "only some names of a batch have changed");
    require(number != 0, "a batch appeared before its data");
    // A call that was never acknowledged may be applied at any time.
    const std::int64_t ended_at = model_.batch_ended_at.at(number);
    require(ended_at == 0 || ended_at >= acknowledged, "an acknowledged batch was lost");
  }

  // A burst of small unnamed tensors of one size, so that most are extras. Each has a value of its
  // own, which it must keep while its neighbours come and go.
  void hoard() {
    const std::int64_t size = small_size();
    for (std::size_t left = pick(40); left > 0; --left) {
      const auto value = static_cast<std::int64_t>(random_() >> 1 | 1);
      if (pick(2) == 0) {
        hoard_.emplace_back(store_.put(kUnnamed, std::vector(size, value)), value);
        continue;
      }
      hoard_.emplace_back(store_.create(kUnnamed, {size}, DType::kInt64), value);
      replace_all(hoard_.back().first, 0, value);
    }
    linger();
    for (const auto& [tensor, value] : hoard_) replace_all(tensor, value, value);
    std::erase_if(hoard_, [this](const auto& /*each*/) { return pick(3) == 0; });
  }

  // Moves amounts between two members of an atomic bundle, in each way that it can be written.
  void transfer() {
    const Bundle& bank = bank_ ? *bank_ : bank_.emplace(store_.bundle("bank", {.readonly = false}));
    const Tensor from = bank["from"];
    const Tensor to = bank["to"];
    Guard transaction = pick(8) == 0 ? bank.write() : bank["transfers"].write();
    const std::int64_t number = ++bank["transfers"].span<std::int64_t>()[0];
    model_.undone_transfers += model_.open_transfer.exchange(number) == number ? 1 : 0;
    for (std::size_t left = 1 + pick(3); left > 0; --left) {
      Guard inner = pick(4) == 0 ? to[0].write() : Guard();
      const auto account = static_cast<std::int64_t>(pick(kAccounts));
      std::int64_t amount = 1;
      if (const std::size_t way = pick(3); way == 0) {
        from.sub_(1);
        amount = kAccounts;
      } else if (way == 1) {
        from.index_add_(0, std::vector{account, account / 2, account}, std::vector(3, -1L));
        amount = 3;
      } else {
        const Guard direct =
            is_planted("AWriteIsOutsideItsGuard") ? Guard() : from[account].write();
        --from.span<std::int64_t>()[account];
      }
      linger();
      if (pick(16) == 0) {
        model_.open_transfer = 0;
        inner.release();
        return transaction.abandon();
      }
      to[static_cast<std::int64_t>(pick(100))].add_(amount);
      if (pick(4) == 0) inner.abandon();
    }
    transaction.release();
    raise_to(model_.transfers, number);
  }

  // Its handle is read-only, and it knows nothing of the log.
  void audit() {
    const std::int64_t acknowledged = model_.transfers;
    const Bundle bank = store_.bundle("bank");
    const Guard guard = bank.read();
    const auto sum_of = [&](std::string_view key) {
      const std::span values = bank[key].span<const std::int64_t>();
      return std::accumulate(values.begin(), values.end(), std::int64_t{0});
    };
    require(sum_of("from") + sum_of("to") == 0, "a transfer was half made");
    require(std::cmp_equal(sum_of("transfers"), bank["to"].version()),
            "the version is not the number of transfers");
    require(sum_of("transfers") >= acknowledged, "an acknowledged transfer was lost");
  }

  void check_tables() {
    appender_.check_log();
    appender_.check_ring();
  }

  void consume(const Message& message) {
    const std::int64_t id =
        uniform_value(message.span<const std::int64_t>(), "a message was half-written");
    const std::uint8_t before = model_.history.at(id).fetch_or(Model::kTaken);
    require((before & Model::kAboutToCommit) != 0, "a message came before its commit");
    require((before & Model::kTaken) == 0 || message.redelivered(),
            "a message came twice, unmarked");
    linger();
    require(uniform_value(message.span<const std::int64_t>(), "a held message changed") == id,
            "a held message changed");
    model_.history[id] |= Model::kConsumed;
    model_.redeliveries += message.redelivered() ? 1 : 0;
  }

  const Channel& channel() {
    return channel_ ? *channel_ : channel_.emplace(store_.channel("feed"));
  }

  // Gives the others, and the kills, a chance to come in between.
  void linger() {
    if (pick(4) == 0) std::this_thread::sleep_for(pick(300) * 1us);
    if (is_told_to_stop == 0) return;
    if (is_planted("AStopLooksOrdinary")) throw Error(ErrorCode::kTimeout, "");
    store_.open("never", {.timeout = kForever});
  }

 private:
  std::size_t pick(std::size_t count) { return random_() % count; }
  std::int64_t small_size() { return kSmallSizes.at(pick(kSmallSizes.size())); }
  bool is_gone(Life life) const { return life == 0 || model_.doomed.at(life); }

  const Tensor& open(std::size_t index) {
    if (!tensors_[index].defined()) tensors_[index] = store_.open(kCounters[index]);
    return tensors_[index];
  }

  // A read-only handle has a mapping of its own.
  const Tensor& open_to_read(std::size_t index) {
    if (pick(2) == 0) return open(index);
    if (!readonly_[index].defined())
      readonly_[index] = store_.open(kCounters[index], {.readonly = true});
    return readonly_[index];
  }

  const Bundle& state() { return state_ ? *state_ : state_.emplace(store_.bundle("state")); }

  static std::string name_of(Life owner) { return "own/" + std::to_string(owner); }

  static std::vector<std::string> batch_names() {
    std::vector<std::string> names(kBatchNames);
    for (int i = 0; i < kBatchNames; ++i) names[i] = "batch/" + std::to_string(i);
    return names;
  }

  static void replace_all(const Tensor& unnamed, std::int64_t expected, std::int64_t value) {
    for (std::int64_t& each : unnamed.span<std::int64_t>())
      require(std::exchange(each, value) == expected, "an unnamed tensor's bytes changed hands");
  }

  std::int64_t owned_value(Life owner) {
    const auto found = unless(ErrorCode::kNotFound, [&] { return store_.open(name_of(owner)); });
    const std::int64_t value =
        found ? uniform_value(found->span<const std::int64_t>(), "a name appeared before its data")
              : 0;
    require(value == model_.owned[owner].value || value == model_.owned[owner].next,
            "an acknowledged create or delete was lost");
    return value;
  }

  // Under a lock.
  std::int64_t checked_value(std::size_t index) {
    const std::int64_t value =
        uniform_value(open(index).span<const std::int64_t>(), "a torn tensor was not reported");
    require(value >= model_.counters[index].value, "an acknowledged write was lost");
    require(open(index).version() >= model_.counters[index].version, "a version went back");
    return value;
  }

  void send() {
    Slot slot = channel().send();
    const std::int64_t id = model_.messages++;
    slot.tensor().slice(0, 0, 100).fill_(id);
    linger();
    if (pick(16) == 0) return;
    slot.tensor().slice(0, 100).fill_(id);
    model_.history.at(id) |= Model::kAboutToCommit;
    slot.commit();
    model_.history[id] |= Model::kCommitted;
  }

  // The child must wait for its parent's lock, and get it even if the parent is killed.
  void fork_under_a_lock() {
    const std::size_t index = pick(kCounters.size());
    const Tensor unnamed =
        store_.create(kUnnamed, {pick(2) == 0 ? kLarge : 10}, DType::kInt64, {.fill = 5});
    pid_t child = 0;
    write(index, [&] {
      child = fork_to([&] {
        life_ = ++model_.lives;
        write(index);
        require(uniform_value(unnamed.span<const std::int64_t>(), "an unnamed tensor changed") == 5,
                "an unnamed tensor changed");
        require(unnamed.add_(1).clone()[0].item<int>() == 6);
      });
    });
    await_child(child);
  }

  // Neither may get an extra that the other gets, or free what the other still has.
  void hoard_beside_a_child() {
    const std::uint64_t seed = random_();
    const pid_t child = fork_to([&] {
      random_.seed(seed);
      hoard();
    });
    hoard();
    await_child(child);
  }

  static pid_t fork_to(const std::function<void()>& body) {
    if (const pid_t child = fork(); child != 0) return child;
    try {
      is_told_to_stop = 0;
      body();
    } catch (const std::exception& error) {
      std::cerr << "in a forked client: " << error.what() << '\n';
      _exit(1);
    }
    _exit(0);
  }

  void await_child(pid_t child) {
    int status = 0;
    for (; waitpid(child, &status, WNOHANG) == 0; linger()) std::this_thread::sleep_for(200us);
    require(status == 0, "a forked client failed");
  }

  Store store_;
  Model& model_;
  std::size_t place_;
  Life life_;
  std::mt19937_64 random_;
  Appender appender_;
  Broadcaster broadcaster_;
  std::array<Tensor, kCounters.size()> tensors_;
  std::array<Tensor, kCounters.size()> readonly_;
  std::optional<Bundle> state_;
  std::optional<Bundle> bank_;
  std::optional<Bundle> last_bundle_;
  std::optional<Channel> channel_;
  std::vector<std::pair<Tensor, std::int64_t>> hoard_;
};

}  // namespace

void set_up(const Store& store, Model& model) {
  store.create("small", {16}, DType::kInt64);
  store.create("large", {40'000}, DType::kInt64);
  std::vector<MemberSpec> members = {{"a", {1000}, DType::kInt64}, {"b", {2}, DType::kInt64}};
  for (int filler = 0; filler < kFillers; ++filler)
    members.push_back({std::to_string(filler), {1}});
  store.stage("state", members).commit();
  members = {{"transfers", {1}, DType::kInt64},
             {"from", {kAccounts}, DType::kInt64},
             {"to", {100}, DType::kInt64}};
  store.stage("bank", members, {.atomic = true}).commit();
  store.channel("feed", {512}, DType::kInt64, {.slots = 4});
  Worker worker(store, model, 0, 0, 0);
  worker.publish();
  worker.put_batch();
}

void work(const Store& store, Model& model, std::size_t place, Life life, std::uint64_t seed) {
  set_nested_lock_timeout(kForever);
  if (kRoles[place] == Role::kHoarder) prctl(PR_SET_NAME, "hoarder");  // For planted_faults.cc.
  const OnSignal interrupter;
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { is_told_to_stop = 1; });
  try {
    for (Worker worker(store, model, place, life, seed);; ++model.steps[place]) {
      worker.step(kRoles[place]);
      worker.linger();
    }
  } catch (const Error& error) {
    if (is_told_to_stop == 0 || error.code() != ErrorCode::kTimeout) throw;
  }
}

void check_outcome(const Store& store, Model& model) {
  Worker worker(store, model, 0, ++model.lives, 0);
  for (std::size_t index = 0; index < kCounters.size(); ++index) worker.write(index);
  worker.subscribe();
  worker.change_own_name();
  worker.open_batch();
  worker.audit();
  worker.check_tables();
  worker.channel().close_send();
  while (const std::optional<Message> message = worker.channel().next()) worker.consume(*message);
  for (std::int64_t id = 0; id < model.messages; ++id)
    require((model.history[id] & (Model::kCommitted | Model::kConsumed)) != Model::kCommitted,
            "a committed message was lost");
}

Tensor last_of_a_hoard(const Store& store, Model& model) {
  Worker worker(store, model, 0, ++model.lives, 0);
  for (int burst = 0; burst < 50; ++burst) worker.hoard();
  return store.create(kUnnamed, {1});
}

}  // namespace tensord::chaos
