#include "server/names/holders.h"

#include <algorithm>
#include <csignal>
#include <fstream>
#include <map>

#include "core/text.h"

namespace tensord::server {
namespace {

using Mapper = SegmentTable::Mapper;

Holder holder_for(const Mapper& mapper) {
  Holder holder{.name = "", .pid = mapper.pid, .process = ""};
  if (mapper.is_call) {
    holder.process = "a gRPC call";
  } else if (mapper.is_foreign) {
    holder.process = str_cat("pid ", mapper.pid, " (in another pid namespace)");
  } else if (mapper.pid != 0) {
    holder.has_gone = kill(static_cast<pid_t>(mapper.pid), 0) != 0 && errno == ESRCH;
    std::string program;
    std::getline(std::ifstream(str_cat("/proc/", mapper.pid, "/comm")), program);
    holder.process =
        str_cat("pid ", mapper.pid, program.empty() ? "" : " (" + quote(program) + ")");
  }
  return holder;
}

}  // namespace

std::vector<Holder> survey_holders(SegmentTable& table, Pins& pins, std::string_view being_written,
                                   bool with_named, std::size_t most) {
  std::vector<Holder> holders = pins.survey();
  if (!with_named)
    std::erase_if(holders, [](const Holder& each) { return each.state == Held::kNamed; });

  // A process may have mapped a segment more than once.
  std::set<std::pair<Mapper, std::pair<shm::SegmentId, std::uint32_t>>> counted;
  std::map<std::tuple<Mapper, std::string, Held>, std::uint64_t> sums;
  for (auto& [mapper, holding] : table.mappers(with_named)) {
    if (counted.emplace(mapper, holding.identity).second)
      sums[{mapper, std::move(holding.name), holding.state}] += holding.bytes;
  }
  std::map<Mapper, Holder> processes;
  for (const auto& [key, bytes] : sums) {
    const auto& [mapper, name, state] = key;
    if (!processes.contains(mapper)) processes[mapper] = holder_for(mapper);
    Holder& holder = holders.emplace_back(processes[mapper]);
    if (mapper.is_call && !name.empty() && name == being_written)
      holder.process = "the writer of the data folder";
    holder.name = name;
    holder.state = state;
    holder.nbytes = bytes;
  }
  std::ranges::sort(holders, std::greater(), &Holder::nbytes);
  holders.resize(std::min(holders.size(), most));
  return holders;
}

}  // namespace tensord::server
