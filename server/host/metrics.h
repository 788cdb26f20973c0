// Prometheus metrics over HTTP. Anyone who reaches the port can read them, so no label holds a
// name that a client chose.
#pragma once

#include <memory>
#include <string_view>

#include "os/tcp.h"
#include "server/state.h"

namespace tensord::server {

// Thread-safe. The store is measured at each scrape.
class Metrics {
 public:
  Metrics(ServerState& store, Endpoint endpoint);
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  // With the port that the system has picked, if it was 0.
  const Endpoint& endpoint() const noexcept { return endpoint_; }

  void observe_call(std::string_view method, int status_code, Clock::duration duration);

 private:
  struct State;

  Endpoint endpoint_;
  std::unique_ptr<State> state_;
};

}  // namespace tensord::server
