// Calling the library: without the GIL while it waits, and as the present task.
#pragma once

#include <nanobind/nanobind.h>
#include <tensord/tensord.h>

#include <chrono>
#include <optional>
#include <utility>

namespace tensord::python {

namespace nb = nanobind;

// The guards that the running code is inside. They are kept in a contextvars.ContextVar.
LockContext current_context();
LockContext context_to_extend();  // The same, for a guard to join before it is set again.
void set_current_context(LockContext context);
LockContext* unshared_context();  // To change in place. Null if another task may see it.
void create_context_variable();

// Whether an exception of that class stops the program from outside, as Ctrl-C, SystemExit and
// cancellation do, rather than being its own control flow.
inline bool is_interruption(PyObject* type) noexcept {
  return type != nullptr && type != Py_None &&
         PyErr_GivenExceptionMatches(type, PyExc_Exception) == 0;
}

// One call. It gives up the GIL if the library is about to sleep, and lets signal handlers run
// meanwhile.
class Call final : public Interrupter, public LockContextScope {
 public:
  explicit Call(LockContext& context) : LockContextScope(context) {}
  ~Call() override { take_gil(); }

  bool should_stop() noexcept override;
  bool thread_runs_tasks() noexcept override;
  void release_gil() noexcept;

  // Raises what a signal handler raised, if one did.
  void finish();

 private:
  void take_gil() noexcept;

  PyThreadState* saved_ = nullptr;
  bool raised_ = false;
  std::optional<std::chrono::steady_clock::time_point> next_check_;
};

// Handing the GIL over can cost milliseconds, so short work keeps it unless it has to wait.
enum class Work { kShort, kLong };

inline Work work_on(std::int64_t elements) {
  return elements <= 16384 ? Work::kShort : Work::kLong;
}
inline Work work_on(const Tensor& tensor) { return work_on(tensor.numel()); }

// `body` must not touch Python objects, nor handles that Python can reassign. The guards that it
// takes join `context`.
template <typename Body>
auto call(LockContext& context, Work work, const Body& body) {
  if constexpr (std::is_void_v<decltype(body())>) {
    call(context, work, [&] { return body(), true; });
  } else {
    Call running(context);
    if (work == Work::kLong) running.release_gil();
    std::optional<decltype(body())> result;
    try {
      result.emplace(body());
    } catch (const std::exception&) {
      running.finish();
      throw;
    }
    running.finish();
    return std::move(*result);
  }
}

template <typename Body>
auto call(Work work, const Body& body) {
  LockContext context = current_context();
  return call(context, work, body);
}

// Calls Python from within a call to the library.
template <typename... Arguments>
void call_back(nb::handle function, Arguments... arguments) {
  // The library must not ask the outer call's Interrupter anything while Python code runs.
  struct Silence : Interrupter {
    bool should_stop() noexcept override { return false; }
  };
  const nb::gil_scoped_acquire gil;
  const Silence silence;
  function(arguments...);
}

}  // namespace tensord::python
