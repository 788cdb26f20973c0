#include "server/memory/handover.h"

#include <sys/socket.h>

#include "core/fail.h"
#include "os/socket.h"
#include "server/host/descriptors.h"

namespace tensord::server {

Handover::Mailbox::Mailbox(Handover& owner, std::uint64_t token, std::uint32_t pid)
    : owner_(owner), token_(token), pid_(pid) {
  const std::lock_guard lock(owner_.mutex_);
  if (token == 0 || owner_.mailboxes_.contains(token)) fail_invalid("the token is 0, or is taken");
  if (owner_.mailboxes_.size() >= descriptor_shares().mailboxes)
    fail(ErrorCode::kOutOfMemory, "the daemon has descriptors for no more mailboxes");
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0)
    fail_os("cannot create a mailbox");
  sending_end_ = Fd(ends[0]);
  receiving_end_ = Fd(ends[1]);
  shutdown(sending_end_.get(), SHUT_RD);  // Nobody would read what a client sent back.
  owner_.mailboxes_[token] = this;
}

Handover::Mailbox::~Mailbox() {
  const std::lock_guard lock(owner_.mutex_);
  owner_.mailboxes_.erase(token_);
  take_back();  // A forked child may keep the client's end open.
}

void Handover::Mailbox::take_back() {
  if (std::exchange(may_be_unread_, false)) receive_packet(receiving_end_.get(), {}, 0);
}

Handover::Opened Handover::open(shm::SegmentId id, const shm::Ticket& ticket, std::uint32_t pid,
                                bool is_under_mps) {
  std::unique_lock in_flight(mutex_);
  const SegmentTable::Lease lease = table_.keep(id, &ticket);
  if (is_under_mps && lease.record().gpu) gpus_.check_mps_allowed("this client");
  try {
    Opened opened{std::move(in_flight), files_.open_for_client(id, pid),
                  gpus_.descriptor(lease.record())};
    table_.note_attached(lease);
    return opened;
  } catch (const Error&) {
    table_.check_not_removed(lease);  // For its log line.
    throw;
  }
}

void Handover::deliver(std::uint64_t token, const SegmentTable::Lease& lease,
                       std::uint64_t store_id, int liveness_fd) {
  const SegmentRecord& segment = lease.record();
  // A client mostly has a slab mapped already, and a GPU's segment needs the checks of open().
  if (segment.is_slab() || segment.gpu) return;
  const std::lock_guard lock(mutex_);
  const auto found = mailboxes_.find(token);
  if (found == mailboxes_.end()) return;
  Mailbox& mailbox = *found->second;
  mailbox.take_back();
  try {
    const shm::SegmentKey key{segment.header.id, segment.ticket, store_id};
    const Fd file = files_.open_for_client(key.id, mailbox.pid_);
    mailbox.may_be_unread_ =
        send_packet(mailbox.sending_end_.get(), bytes_of(key), std::array{file.get(), liveness_fd});
  } catch (const Error&) {  // The client learns why from the fd socket.
  }
}

void Handover::settle() {
  const std::lock_guard none_in_flight(mutex_);
  for (const auto& [token, mailbox] : mailboxes_) mailbox->take_back();
}

}  // namespace tensord::server
