// Putting back the segments whose files have been removed, so that the next daemon finds them too.
// This daemon serves them either way: see server/host/kept_files.h.
#pragma once

#include "server/memory/reclaimer.h"

namespace tensord::server {

class Restorer {
 public:
  // Starts a thread, which looks about once a second.
  Restorer(SegmentTable& table, const SegmentFiles& files, const Budget& budget,
           Reclaimer& reclaimer);

  // For a daemon that has stopped serving. Tries once more, and logs what ends with it.
  void finish();

 private:
  void restore_all();
  void check_room(std::uint64_t bytes) const;

  SegmentTable& table_;
  const SegmentFiles& files_;
  const Budget& budget_;
  Reclaimer& reclaimer_;
  std::vector<shm::SegmentId> waiting_;  // Those that the last attempt left without a file.
  std::string last_failure_;             // So that the log has it only once.
  Alarm alarm_;
  std::jthread thread_;
};

}  // namespace tensord::server
