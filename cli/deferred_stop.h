// Holding back Ctrl-C while tensorctl does something that it must not leave half done.
#pragma once

#include <tensord/interrupt.h>

namespace tensord::cli {

// While one exists, SIGINT, SIGTERM and SIGHUP do not end the process. They end any wait of the
// library's, whose call then throws, and let work that has begun run to its end. The destructor
// then dies of the signal, so a shell sees what it would have seen without the delay. A signal that
// the process was told to ignore, as by nohup, stays ignored. There is at most one at a time.
class DeferredStop final : public Interrupter {
 public:
  DeferredStop() noexcept;
  ~DeferredStop() override;

  bool should_stop() noexcept override { return signal() != 0; }

  static int signal() noexcept;  // The one that has arrived, or 0.
};

}  // namespace tensord::cli
