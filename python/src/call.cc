#include "python/src/call.h"

#include <unistd.h>
#include <unwind.h>

#include "python/src/bridge.h"

// An exiting interpreter ends a daemon thread by unwinding it from wherever it asks for the GIL.
// Our destructors would then touch Python's objects without it. That can be under any call into
// Python, so the linker sends all unwinding of this module through here, and such a thread sleeps
// until the process ends, as it does by itself from Python 3.14 on.
using Personality = _Unwind_Reason_Code(int, _Unwind_Action, _Unwind_Exception_Class,
                                        _Unwind_Exception*, _Unwind_Context*);
Personality real_personality asm("__real___gxx_personality_v0");
Personality wrap_personality asm("__wrap___gxx_personality_v0");

_Unwind_Reason_Code wrap_personality(int version, _Unwind_Action actions,
                                     _Unwind_Exception_Class kind, _Unwind_Exception* exception,
                                     _Unwind_Context* frame) {
  if ((actions & _UA_FORCE_UNWIND) == 0)
    return real_personality(version, actions, kind, exception, frame);
  while (true) pause();
}

namespace tensord::python {
namespace {

// Its value is a capsule with a LockContext, which a task shares with those that it has started.
PyObject* context_variable = nullptr;

LockContext* context_in(PyObject* capsule) noexcept {
  return static_cast<LockContext*>(PyCapsule_GetPointer(capsule, nullptr));
}

// Whether `holder` leads to `value` within that many steps, through objects that nothing else
// refers to. If so, there is no other way to `value`.
template <int kSteps>
bool holds_alone(PyObject* holder, void* value) noexcept {
  const visitproc visit = [](PyObject* held, void* sought) -> int {
    if (Py_REFCNT(held) != 1) return 0;
    if constexpr (kSteps > 1) {
      if (held != sought) return holds_alone<kSteps - 1>(held, sought) ? 1 : 0;
    }
    return held == sought ? 1 : 0;
  };
  const PyTypeObject* const type = Py_TYPE(holder);
  return (type->tp_flags & Py_TPFLAGS_HAVE_GC) != 0 && type->tp_is_gc == nullptr &&
         type->tp_traverse(holder, visit, value) != 0;
}

// Borrowed from the running code's context. Null until that has had a guard.
PyObject* current_capsule() {
  PyObject* value = nullptr;
  if (PyContextVar_Get(context_variable, nullptr, &value) != 0) throw nb::python_error();
  Py_XDECREF(value);
  return value;
}

}  // namespace

void create_context_variable() {
  context_variable = PyContextVar_New("tensord.guards", nullptr);
  if (context_variable == nullptr) throw nb::python_error();
}

LockContext current_context() {
  PyObject* const capsule = current_capsule();
  return capsule != nullptr ? *context_in(capsule) : LockContext();
}

// One whose guards have all been closed is as good as empty, so it can give up their memory.
LockContext context_to_extend() {
  PyObject* const capsule = current_capsule();
  if (capsule == nullptr) return {};
  LockContext& present = *context_in(capsule);
  if (present.is_inside_any()) return present;
  return std::move(present);
}

// The steps are context, mapping, node.
LockContext* unshared_context() {
  PyObject* const capsule = current_capsule();
  return capsule != nullptr && holds_alone<3>(PyThreadState_Get()->context, capsule)
             ? context_in(capsule)
             : nullptr;
}

// Nothing resets it, since a guard may be left in another context. A closed guard counts for
// nothing.
void set_current_context(LockContext context) {
  // Setting the variable costs as much as all the rest of a lock. If no copy of the context shares
  // its value, changing that in place comes to the same.
  if (LockContext* const present = unshared_context()) {
    *present = std::move(context);
    return;
  }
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
