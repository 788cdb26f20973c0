#include "python/src/call.h"

#include <unistd.h>
#include <unwind.h>

#include "python/src/bridge.h"

// An exiting interpreter ends a daemon thread by unwinding it from wherever it asks for the GIL.
// Our destructors would then touch Python's objects without it. That can be under any call into
// Python, so the linker sends all unwinding of this module through here, and such a thread sleeps
// until the process ends, as it does by itself from Python 3.14 on.
// NOLINTBEGIN(*-reserved-identifier,cert-dcl*,readability-identifier-naming): the linker's names
extern "C" {
_Unwind_Reason_Code __real___gxx_personality_v0(int, _Unwind_Action, _Unwind_Exception_Class,
                                                _Unwind_Exception*, _Unwind_Context*);

_Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class kind,
                                                _Unwind_Exception* exception,
                                                _Unwind_Context* frame) {
  if ((actions & _UA_FORCE_UNWIND) == 0)
    return __real___gxx_personality_v0(version, actions, kind, exception, frame);
  while (true) pause();
}
}
// NOLINTEND(*-reserved-identifier,cert-dcl*,readability-identifier-naming)

namespace tensord::python {
namespace {

// Its value is a capsule with a LockContext, which is never changed: tasks share it.
PyObject* context_variable = nullptr;

LockContext* context_in(PyObject* capsule) noexcept {
  return static_cast<LockContext*>(PyCapsule_GetPointer(capsule, nullptr));
}

}  // namespace

void create_context_variable() {
  context_variable = PyContextVar_New("tensord.guards", nullptr);
  if (context_variable == nullptr) throw nb::python_error();
}

LockContext current_context() {
  PyObject* value = nullptr;
  if (PyContextVar_Get(context_variable, nullptr, &value) != 0) throw nb::python_error();
  const nb::object capsule = nb::steal(value);
  return value != nullptr ? *context_in(value) : LockContext();
}

// Nothing resets it, since a guard may be left in another context. A closed guard counts for
// nothing.
void set_current_context(LockContext context) {
  auto owned = std::make_unique<LockContext>(std::move(context));
  const nb::object capsule = nb::steal(
      PyCapsule_New(owned.get(), nullptr, [](PyObject* self) { delete context_in(self); }));
  if (!capsule.is_valid()) throw nb::python_error();
  std::ignore = owned.release();
  if (!nb::steal(PyContextVar_Set(context_variable, capsule.ptr())).is_valid())
    throw nb::python_error();
}

bool Call::should_stop() noexcept {
  const auto now = std::chrono::steady_clock::now();
  if (next_check_ && now >= *next_check_ && !raised_) {
    take_gil();
    raised_ = PyErr_CheckSignals() != 0;
  }
  if (!next_check_ || now >= *next_check_) next_check_ = now + std::chrono::milliseconds(50);
  release_gil();
  return raised_;
}

bool Call::thread_runs_tasks() noexcept {
  if (raised_) return false;
  take_gil();
  const nb::object answer = nb::steal(
      from_cpython([] { return package_attribute("tensord._locks", "thread_runs_tasks")(); }));
  raised_ = !answer.is_valid();
  return answer.ptr() == Py_True;
}

void Call::release_gil() noexcept {
  if (saved_ == nullptr) saved_ = PyEval_SaveThread();
}

void Call::take_gil() noexcept {
  if (saved_ != nullptr) PyEval_RestoreThread(std::exchange(saved_, nullptr));
}

void Call::finish() {
  take_gil();
  if (raised_) throw nb::python_error();
}

}  // namespace tensord::python
