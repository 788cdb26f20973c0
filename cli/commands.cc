#include "cli/commands.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "cli/arguments.h"
#include "cli/deferred_stop.h"
#include "cli/op.h"
#include "cli/python_helper.h"
#include "cli/report.h"
#include "cli/values.h"
#include "client/store/first_names.h"
#include "core/text.h"

namespace tensord::cli {
namespace {

void print(const Invocation& call, const Json& report) {
  call.json ? print_json(std::cout, report) : print_text(std::cout, report);
}

// For commands that have nothing to tell a person who sees no error.
void acknowledge(const Invocation& call, const Json& report) {
  if (call.json) print_json(std::cout, report);
}

// A word that the library refuses on sight is wrong usage.
template <typename Parse>
auto as_usage(const Parse& parse) {
  try {
    return parse();
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

Device device_of(const Invocation& call) {
  return as_usage([&] { return Device(call.device); });
}

CudaSharing sharing_of(const Invocation& call) {
  if (call.cuda_sharing.empty()) return CudaSharing::kDefault;
  return as_usage([&] { return parse_cuda_sharing(call.cuda_sharing); });
}

std::optional<DType> dtype_of(const Invocation& call) {
  if (call.dtype.empty()) return std::nullopt;
  return as_usage([&] { return parse_dtype(call.dtype); });
}

std::optional<std::uint64_t> undo_bytes_of(const Invocation& call) {
  if (call.undo_bytes.empty()) return std::nullopt;
  return as_usage([&] { return parse_bytes(call.undo_bytes); });
}

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

// One line that is redrawn, if a load or a pull is large or slow enough to need it, and erased at
// the end.
class ProgressLine {
 public:
  ~ProgressLine() { erase(); }

  void erase() {
    if (std::exchange(shown_, false)) std::cerr << "\r\033[K";
  }

  void operator()(std::uint64_t done, std::uint64_t total) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_ && (shown_ || total < kSurelyLong)) return;
    next_ = now + kInterval;
    shown_ = true;
    std::cerr << "\rloading: " + format_bytes(done) + " of " + format_bytes(total) + "\033[K";
  }

 private:
  static constexpr std::uint64_t kSurelyLong = 256 << 20;
  static constexpr std::chrono::milliseconds kInterval{200};
  std::chrono::steady_clock::time_point next_ = std::chrono::steady_clock::now() + kInterval;
  bool shown_ = false;
};

// Unlike an open, this reads nothing back from disk.
std::optional<Entry> find_entry(const Store& store, const std::string& name) {
  const std::vector<Entry> entries = internal::list_first(store, name, 1);
  if (entries.empty() || entries[0].name != name) return std::nullopt;
  return entries[0];
}

Json describe_name(const Store& store, const std::string& name) {
  try {
    return describe(store.open(name, {.readonly = true}));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInvalidArgument) throw;
    const std::optional<Entry> entry = find_entry(store, name);
    if (!entry) throw;
    if (entry->kind == EntryKind::kChannel) return describe(store.channel(name));
    if (entry->kind == EntryKind::kTable) return describe(store.table(name), *entry);
    const Bundle bundle = store.bundle(name);
    // A daemon that is too old to list versions keeps only one.
    return describe(bundle, *entry,
                    entry->keep > 1 ? store.versions(name) : std::vector{bundle.version()});
  }
}

bool is_sealed(const Entry& entry) { return entry.keep > 1 || entry.persist || entry.evictable; }

// The library's remedy for a sealed bundle is to open it read-only, which is none for an op.
Tensor open_for_op(const Store& store, const std::string& address) {
  try {
    return store.open(address);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kPermissionDenied) throw;
    const std::optional<Entry> entry = find_entry(store, address.substr(0, address.find(':')));
    if (!entry || !is_sealed(*entry)) throw;
    throw std::runtime_error(
        "op: " + quote(entry->name) +
        " has keep, persist or evictable, so it can only be read; save it, and load that file "
        "under another name for a copy that can be changed");
  }
}

// Of a name, or of the one member that "NAME:KEY" stands for.
std::vector<HeldLock> locks_on(const Store& store, const std::string& address) {
  std::vector<HeldLock> locks = store.locks(address).held;
  std::erase_if(locks, [&](const HeldLock& lock) {
    return lock.name != address.substr(0, address.find(':'));
  });
  return locks;
}

void warn(const std::string& warning) { print_error("warning: " + warning); }

// Tells of a name that has just been created or replaced.
void report_arrival(const Invocation& call, const Store& store, const char* verb,
                    std::uint64_t version) {
  Json report = {{"version", version}};
  if (const std::optional<Entry> entry = find_entry(store, call.name)) {
    report.update(describe(*entry));
    const bool is_table = entry->kind == EntryKind::kTable;
    const std::uint64_t count = is_table ? entry->row_count : entry->member_count;
    if (!call.json)
      std::cout << verb << ' ' << entry->name << ": " << count << (is_table ? " row" : " tensor")
                << (count == 1 ? ", " : "s, ") << format_bytes(entry->nbytes) << ", version "
                << version << '\n';
  }
  acknowledge(call, report);
}

}  // namespace

void run_ls(const Invocation& call) {
  Json entries = Json::array();
  for (const Entry& entry : connect(call.socket).list(call.name))
    entries.push_back(call.quiet ? Json(entry.name) : describe(entry));
  if (call.quiet && !call.json) {
    // No name has a control character, so each is one line as it is.
    for (const Json& name : entries) std::cout << name.get_ref<const std::string&>() << '\n';
    return;
  }
  // A person is spared the columns that say nothing.
  for (const auto& [key, usual] : {std::pair<const char*, Json>("device", "cpu"),
                                   {"row_count", nullptr},
                                   {"lost", false},
                                   {"atomic", false},
                                   {"undo_bytes", nullptr},
                                   {"keep", 1},
                                   {"persist", false},
                                   {"disk_version", nullptr},
                                   {"evictable", false},
                                   {"only_on_disk", false}}) {
    if (!call.json) drop_column_if_usual(entries, key, usual);
  }
  print(call, entries);
}

void run_info(const Invocation& call) {
  const Store store = connect(call.socket);
  Json report = describe_name(store, call.name);
  const std::vector<HeldLock> locks = locks_on(store, call.name);
  if (report["kind"] != "channel" && (call.json || !locks.empty()))
    report["locks"] = describe(locks);
  print(call, report);
}

void run_cat(const Invocation& call) {
  const Store store = connect(call.socket);
  const std::string name = call.name.substr(0, call.name.find(':'));
  const std::optional<Entry> entry = find_entry(store, name);
  const bool is_table = entry && entry->kind == EntryKind::kTable;
  if (is_table && name == call.name) {
    const Table table = store.table(name);
    return print_table_rows(std::cout, table.fields(), apply_slice(table, call.slice));
  }
  const Tensor tensor =
      apply_slice(is_table ? store.table(name).column(call.name.substr(name.size() + 1))
                           : store.open(call.name, {.readonly = true}),
                  call.slice);
  const Notation notation = call.json                    ? Notation::kJson
                            : isatty(STDOUT_FILENO) != 0 ? Notation::kSummary
                                                         : Notation::kText;
  Guard guard = tensor.read({.allow_torn = call.allow_torn});
  const auto print_values = snapshot_values(tensor, notation);
  std::string head = describe(tensor).dump();
  guard.release();
  head.back() = ',';
  if (call.json) std::cout << head << "\"data\":";
  print_values(std::cout);
  std::cout << (call.json ? "}\n" : "\n");
}

void run_create(const Invocation& call) {
  const Shape shape = parse_shape(call.shape);
  const DType dtype = dtype_of(call).value_or(DType::kFloat32);
  const CreateOptions options{device_of(call), parse_scalar(call.fill),
                              call.exist_ok,   sharing_of(call),
                              call.atomic,     undo_bytes_of(call)};
  acknowledge(call, describe(connect(call.socket).create(call.name, shape, dtype, options)));
}

void run_op(const Invocation& call) {
  const auto apply = parse_op(call.op, call.words);
  const Store store = connect(call.socket);
  const Tensor tensor = open_for_op(store, call.name);
  {
    const DeferredStop stop;  // A death under the write lock would tear the tensor.
    apply(store, apply_slice(tensor, call.slice));
  }
  acknowledge(call, describe(tensor));
}

void run_load(const Invocation& call) {
  LoadOptions options{device_of(call), dtype_of(call), warn, nullptr, sharing_of(call)};
  options.skip = call.skip;
  options.atomic = call.atomic;
  options.undo_bytes = undo_bytes_of(call);
  if (call.keep) options.keep = parse_integer(*call.keep);
  options.persist = call.persist;
  options.evictable = call.evictable;
  const Store store = connect(call.socket);
  const auto load_in_python = [&] {
    const Json keywords = {{"device", call.device},
                           {"dtype", or_null(call.dtype)},
                           {"cuda_sharing", or_null(call.cuda_sharing)},
                           {"atomic", options.atomic},
                           {"undo_bytes", or_null(options.undo_bytes)},
                           {"keep", or_null(options.keep)},
                           {"persist", or_null(options.persist)},
                           {"evictable", or_null(options.evictable)}};
    std::vector<std::string> words = {"load", store.socket(), call.name, call.file,
                                      keywords.dump()};
    words.insert(words.end(), call.skip.begin(), call.skip.end());
    return std::stoull(run_python_helper(words));
  };
  options.load_pytorch = [&](const std::vector<Shard>& /*files*/) { return load_in_python(); };
  options.load_table = load_in_python;
  ProgressLine progress;
  if (isatty(STDERR_FILENO) != 0) options.on_progress = std::ref(progress);
  const std::uint64_t version = store.load(call.name, call.file, options);
  progress.erase();
  report_arrival(call, store, "loaded", version);
}

void run_pull(const Invocation& call) {
  ProgressLine progress;
  PullOptions options{call.token_file, call.tls_ca, device_of(call), sharing_of(call)};
  if (isatty(STDERR_FILENO) != 0) options.on_progress = std::ref(progress);
  options.on_warning = [&progress](const std::string& failure) {
    progress.erase();
    warn(failure + "; trying again");
  };
  const Store store = connect(call.socket);
  const auto report = [&](std::uint64_t version) {
    progress.erase();
    report_arrival(call, store, "pulled", version);
    return static_cast<bool>(std::cout.flush());
  };
  call.follow ? store.follow(call.name, call.from, report, options)
              : void(report(store.pull(call.name, call.from, options)));
}

void run_save(const Invocation& call) {
  const Store store = connect(call.socket);
  if (needs_python_to_save(call.file, call.format)) {
    run_python_helper({"save", store.socket(), call.name, call.file,
                       Json{{"format", or_null(call.format)}}.dump()});
  } else {
    store.save(call.name, call.file, {call.format});
  }
  acknowledge(call, {{"name", call.name}, {"file", call.file}});
}

void run_versions(const Invocation& call) {
  const std::vector<std::uint64_t> versions = connect(call.socket).versions(call.name);
  if (call.json) return print_json(std::cout, versions);
  for (const std::uint64_t version : versions) std::cout << version << '\n';
}

void run_rollback(const Invocation& call) {
  const auto version = call.version ? std::optional(parse_version(*call.version)) : std::nullopt;
  const Store store = connect(call.socket);
  report_arrival(call, store, "rolled back", store.rollback(call.name, version));
}

void run_flush(const Invocation& call) {
  const Timeout timeout = call.timeout ? parse_timeout(*call.timeout) : kForever;
  const std::uint64_t version = connect(call.socket).flush(call.name, timeout);
  acknowledge(call, {{"name", call.name}, {"version", version}});
  if (!call.json)
    std::cout << "flushed " << call.name << ": version " << version << " is on disk\n";
}

void run_watch(const Invocation& call) {
  connect(call.socket).watch(call.name, [&call](const Event& event) {
    const char* const verb = event.type == EventType::kCreated     ? "created"
                             : event.type == EventType::kPublished ? "published"
                                                                   : "deleted";
    acknowledge(call, {{"event", verb}, {"name", event.name}, {"version", event.revision}});
    if (!call.json)
      std::cout << verb << ' ' << event.name
                << (event.type == EventType::kPublished
                        ? " version " + std::to_string(event.revision)
                        : "")
                << '\n';
    return static_cast<bool>(std::cout.flush());
  });
}

void run_rm(const Invocation& call) {
  if (call.words.empty() && call.prefixes.empty()) throw UsageError("give a NAME, or --prefix");
  // A script whose variable is unset would otherwise empty the store.
  if (std::ranges::any_of(call.prefixes, &std::string::empty))
    throw UsageError("--prefix is empty; to delete everything, use shutdown --purge");
  const Store store = connect(call.socket);
  Json removed = Json::array();
  std::string failures;
  const auto remove = [&](const std::string& name, bool may_be_gone) {
    try {
      store.remove(name);
      removed.push_back(name);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kUnavailable) throw;
      if (error.code() == ErrorCode::kNotFound && may_be_gone) return;
      failures += (failures.empty() ? "" : "; ") + std::string(error.what());
    }
  };
  for (const std::string& name : call.words) remove(name, false);
  for (const std::string& prefix : call.prefixes) {
    for (const Entry& entry : store.list(prefix)) remove(entry.name, true);
  }
  if (!failures.empty()) throw std::runtime_error(failures);
  acknowledge(call, {{"removed", removed}});
}

void run_status(const Invocation& call) {
  // It is the health check, so it does not wait for a restart.
  const Store store = connect(call.socket, {.timeout = kNoWait, .start_daemon = false});
  Json report = {{"socket", store.socket()}};
  report.update(describe(store.status()));
  if (!call.json && report["gpus"].empty()) report.erase("gpus");
  print(call, report);
}

void run_holders(const Invocation& call) {
  print(call, describe(connect(call.socket, {.start_daemon = false}).holders()));
}

void run_shutdown(const Invocation& call) {
  // Only a daemon can free what a stopped one has kept.
  connect(call.socket, {.timeout = kNoWait, .start_daemon = call.purge}).shutdown(call.purge);
  acknowledge(call, {{"purged", call.purge}});
}

void print_error(const std::string& message) {
  std::cerr << "tensorctl: " << printable(message) << '\n';
}

}  // namespace tensord::cli
