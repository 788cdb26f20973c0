#pragma once

#include <tensord/export.h>

namespace tensord {

// While one exists, it can cut short every wait of the thread that made it: for a lock, a version,
// a name or the daemon. The call then throws Timeout, and holds nothing. If that exception
// destroys a Guard or a Message while this object lives, the write is torn and the message goes
// back, as they would at the process's death.
class TENSORD_API Interrupter {
 public:
  Interrupter() noexcept;
  Interrupter(const Interrupter&) = delete;
  Interrupter& operator=(const Interrupter&) = delete;
  virtual ~Interrupter();

  // Called before the thread first sleeps, and then at least ten times a second. A call that need
  // not wait never calls it. Once it has returned true, it should go on doing so.
  virtual bool should_stop() noexcept = 0;

 private:
  friend bool is_interrupted() noexcept;
  friend int interruptions_in_flight() noexcept;

  Interrupter* outer_;
  bool has_stopped_ = false;
};

}  // namespace tensord
