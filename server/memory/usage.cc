#include "server/memory/usage.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "core/text.h"
#include "os/mapping.h"
#include "server/memory/budget.h"

namespace tensord::server {
namespace {

std::string describe_holder(const Holder& holder) {
  const std::string what = holder.state == Held::kSlabs     ? "slabs"
                           : holder.state == Held::kUnnamed ? "unnamed tensors"
                           : holder.state == Held::kNamed   ? quote(holder.name)
                           : holder.name.empty()            ? "deleted tensors"
                                                            : "deleted " + quote(holder.name);
  const std::string who = holder.process.empty() ? "an unknown process" : holder.process;
  const std::string how = holder.reference_count != 0 ? "unclaimed references from " + who
                          : holder.has_gone           ? "a forked child of " + who
                                                      : who;
  return str_cat(format_bytes(holder.nbytes), " of ", what, " held by ", how);
}

// In parentheses, or nothing.
std::string describe_largest(const std::vector<Holder>& holders) {
  constexpr std::size_t kMostNamed = 3;
  std::string held;
  for (std::size_t i = 0; i < std::min(holders.size(), kMostNamed); ++i)
    held += (i == 0 ? " (" : ", ") + describe_holder(holders[i]);
  if (!held.empty()) held += holders.size() > kMostNamed ? ", and more in tensorctl holders)" : ")";
  return held;
}

}  // namespace

void measure_machine(const std::string& state_folder, Usage& usage) {
  std::uint64_t pages = 0;
  std::uint64_t resident = 0;
  std::uint64_t of_files = 0;  // The program, and the segments that calls have mapped.
  std::ifstream("/proc/self/statm") >> pages >> resident >> of_files;
  usage.daemon_bytes = (resident - std::min(resident, of_files)) * page_bytes();

  std::error_code error;
  for (std::filesystem::directory_iterator file(state_folder, error), end; !error && file != end;
       file.increment(error)) {
    if (struct stat status{}; stat(file->path().c_str(), &status) == 0)
      usage.catalog_bytes += static_cast<std::uint64_t>(status.st_blocks) * 512;
  }

  const TmpfsUsage tmpfs = read_tmpfs_usage();
  const std::uint64_t ours = usage.used_bytes + usage.pooled_bytes + usage.catalog_bytes;
  usage.shm_free_bytes = tmpfs.free_bytes;
  usage.shm_others_bytes = tmpfs.used_bytes - std::min(tmpfs.used_bytes, ours);
}

std::string explain_shortage(const Usage& usage, const std::vector<Holder>& holders,
                             const Evictable& evictable, bool is_of_tmpfs) {
  struct Share {
    std::uint64_t bytes;
    std::string where;
    const char* remedy;
  };
  const std::uint64_t others =
      usage.unnamed_bytes + usage.stranded_bytes + usage.earlier_bytes + evictable.bytes;
  std::vector<Share> shares = {
      {usage.used_bytes - std::min(usage.used_bytes, others), "has a name", "delete tensors"},
      {evictable.bytes, "is evictable" + describe_largest(evictable.holders),
       evictable.holders.empty() ? "delete tensors" : "make its holders let go"},
      {usage.earlier_bytes, "is earlier versions", "publish with a lower keep"},
      {usage.unnamed_bytes, "has no name" + describe_largest(holders), "make its holders let go"},
      {usage.stranded_bytes, "is stranded in slabs", "replace the small tensors that keep them"},
      {usage.description_bytes, "is names, keys and metadata", "delete names"},
      {is_of_tmpfs ? usage.shm_others_bytes : 0, "is taken by other programs or stores",
       "remove their files"}};
  std::ranges::sort(shares, std::greater(), &Share::bytes);

  std::string text;
  for (const Share& share : shares) {
    if (share.bytes > shares[0].bytes / 100)
      text += str_cat(text.empty() ? "" : ", ", format_bytes(share.bytes), " ", share.where);
  }
  if (!text.empty()) text += str_cat("; ", shares[0].remedy, " or ");
  return text + (is_of_tmpfs ? "enlarge /dev/shm (Docker: --shm-size)" : "raise --memory-limit");
}

}  // namespace tensord::server
