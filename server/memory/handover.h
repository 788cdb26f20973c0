// Opening a segment's descriptors for a client.
#pragma once

#include <mutex>
#include <unordered_map>

#include "server/memory/segment_table.h"

namespace tensord::server {

// Thread-safe.
class Handover {
 public:
  // Let go of it as soon as the descriptors are sent: until then the segment looks used.
  struct Opened {
    std::unique_lock<std::mutex> in_flight;
    Fd file;
    int gpu_descriptor;  // Valid while `file` is open, or -1.
  };

  // As shm/mailbox.h describes. It must not outlive its owner.
  class Mailbox {
   public:
    // For the process with that pid. Throws OutOfMemory if there are too many.
    Mailbox(Handover& owner, std::uint64_t token, std::uint32_t pid);
    Mailbox(const Mailbox&) = delete;
    Mailbox& operator=(const Mailbox&) = delete;
    ~Mailbox();

    int receiving_end() const noexcept { return receiving_end_.get(); }

   private:
    friend class Handover;
    void take_back();  // Under the owner's mutex.

    Handover& owner_;
    const std::uint64_t token_;
    const std::uint32_t pid_;
    Fd sending_end_;
    Fd receiving_end_;
    bool may_be_unread_ = false;
  };

  Handover(SegmentTable& table, const SegmentFiles& files, const GpuMemory& gpus)
      : table_(table), files_(files), gpus_(gpus) {}

  Opened open(shm::SegmentId id, const shm::Ticket& ticket, std::uint32_t pid,
              bool is_under_mps = false);

  // Puts the segment into the mailbox with that token, in place of any other, if there is such a
  // mailbox and the segment is one to deliver. It never waits for the client.
  void deliver(std::uint64_t token, const SegmentTable::Lease& lease, std::uint64_t store_id,
               int liveness_fd);

  // Returns once the daemon has closed its copy of every descriptor that a client has by now, and
  // has taken back the deliveries that nobody has read.
  void settle();

 private:
  SegmentTable& table_;
  const SegmentFiles& files_;
  const GpuMemory& gpus_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Mailbox*> mailboxes_;  // By token. Under the mutex.
};

}  // namespace tensord::server
