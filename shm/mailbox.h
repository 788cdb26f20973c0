// Mailboxes: how an Open brings its segment's descriptors along, and so saves the round trip of
// shm/fd_protocol.h.
//
// A client asks for a mailbox on the fd socket, and gets the receiving end of a socket pair. For an
// Open that names the mailbox, the daemon sends a *delivery* there before it replies: a SegmentKey,
// with the descriptors of the segment and of the liveness file.
//
// No delivery is promised. The daemon keeps the receiving end too, and takes back one that has not
// been read when it looks for memory to free. A client that finds none asks the fd socket.
#pragma once

#include "shm/segment.h"

namespace tensord::shm {

inline constexpr std::array<char, 8> kMailboxMagic = {'m', 'a', 'i', 'l', 'b', 'o', 'x', '\0'};

// The reply is an FdReply, with one descriptor. The mailbox lasts as long as the connection, or
// until that asks for another.
struct MailboxRequest {
  std::array<char, 8> magic = kMailboxMagic;
  std::uint64_t token = 0;  // Random, and not 0. It is what an Open names the mailbox by.
};

static_assert(sizeof(MailboxRequest) == 16 && sizeof(SegmentKey) == 32);

}  // namespace tensord::shm
