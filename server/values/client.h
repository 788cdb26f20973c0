// The other end of a call.
#pragma once

#include <tensord/timeout.h>

#include <string>

#include "shm/liveness.h"

namespace tensord::server {

// Thread-safe.
class Client {
 public:
  // A little less than is left until the deadline, so that the client still learns what the call
  // was waiting for.
  virtual Timeout time_left() const = 0;

  virtual shm::Principal principal() const = 0;

  // The same for all the calls of one connection.
  virtual const std::string& connection() const = 0;

  // Ends the call with an error. A message that the socket has taken a part of stays in memory, and
  // its sender blocked, until the client reads on or is disconnected.
  virtual void abort(const std::string& reason) = 0;

  // Closes the connection. Only for a call that is blocked on it.
  virtual void disconnect() = 0;

 protected:
  ~Client() = default;
};

}  // namespace tensord::server
