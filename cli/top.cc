#include "cli/top.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <sstream>
#include <thread>

#include "cli/report.h"
#include "core/text.h"

namespace tensord::cli {
namespace {

constexpr std::size_t kLargestShown = 10;

Json survey(const Store& store) {
  std::vector<Entry> entries = store.list();
  const std::size_t only_on_disk =
      std::erase_if(entries, [](const Entry& entry) { return entry.only_on_disk; });
  std::stable_sort(entries.begin(), entries.end(),
                   [](const Entry& a, const Entry& b) { return a.nbytes > b.nbytes; });
  entries.resize(std::min(entries.size(), kLargestShown));
  Json largest = Json::array();
  for (const Entry& entry : entries)
    largest.push_back({{"name", entry.name},
                       {"kind", to_string(entry.kind)},
                       {"nbytes", entry.nbytes},
                       {"row_count", describe(entry)["row_count"]},
                       {"device", entry.device},
                       {"keep", entry.kind == EntryKind::kBundle ? Json(entry.keep) : Json()}});
  LockReport report = store.locks();
  std::stable_sort(report.held.begin(), report.held.end(),
                   [](const HeldLock& a, const HeldLock& b) { return a.held_for > b.held_for; });
  return {{"status", describe(store.status())},
          {"only_on_disk_count", only_on_disk},
          {"largest", std::move(largest)},
          {"locks", describe(report.held)},
          {"torn", report.torn},
          {"truncated", report.truncated}};
}

void draw(std::ostream& out, Json report) {
  drop_column_if_usual(report["largest"], "keep", 1);
  drop_column_if_usual(report["largest"], "row_count", nullptr);
  const Json& status = report["status"];
  const auto size = [&status](const char* key) { return format_bytes(status[key]); };
  out << "tensors: " << status["tensor_count"] << ", bundles: " << status["bundle_count"]
      << ", channels: " << status["channel_count"] << ", tables: " << status["table_count"]
      << "\nmemory: " << size("used_bytes") << " of " << size("limit_bytes") << " used, "
      << size("description_bytes") << " in descriptions, " << size("pooled_bytes")
      << " pooled\nof the used: " << size("unnamed_bytes") << " unnamed (" << size("deleted_bytes")
      << " deleted, " << size("pinned_bytes") << " pinned), " << size("stranded_bytes")
      << " stranded, " << size("earlier_bytes")
      << " in earlier versions\ndaemon: " << size("daemon_bytes")
      << ", catalog: " << size("catalog_bytes") << ", /dev/shm: " << size("shm_free_bytes")
      << " free, " << size("shm_others_bytes") << " taken by others\n";
  if (!status["data_dir"].is_null())
    out << "disk: " << size("disk_bytes") << " in "
        << printable(status["data_dir"].get<std::string>())
        << ", bundles only there: " << report["only_on_disk_count"] << '\n';
  for (const Json& gpu : status["gpus"])
    out << printable(gpu["uuid"].get<std::string>()) << ": " << format_bytes(gpu["used_bytes"])
        << " of " << format_bytes(gpu["limit_bytes"]) << " used\n";
  for (const Json& table : std::array{report["largest"], status["holders"], report["locks"]}) {
    if (!table.empty()) print_text(out << '\n', table);
  }
  if (!report["torn"].empty()) print_text(out << '\n', {{"torn", report["torn"]}});
  if (report["truncated"]) out << "There are more locks or torn tensors than these.\n";
}

// From the top left, without flicker, and cut to the window.
void redraw(const std::string& text) {
  winsize window{};
  ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
  std::istringstream lines(text);
  std::cout << "\033[?7l\033[H";
  std::string line;
  for (int row = 1; row != window.ws_row && std::getline(lines, line); ++row)
    std::cout << "\033[K" << line << '\n';
  std::cout << "\033[J\033[?7h" << std::flush;
}

}  // namespace

void run_top(const Invocation& call) {
  const Store store = connect(call.socket, {.start_daemon = false});
  if (call.json) return print_json(std::cout, survey(store));
  if (call.once || isatty(STDOUT_FILENO) == 0) return draw(std::cout, survey(store));
  for (; std::cout; std::this_thread::sleep_for(std::chrono::seconds(1))) {
    std::ostringstream text;
    draw(text, survey(store));
    redraw(text.str());
  }
}

}  // namespace tensord::cli
