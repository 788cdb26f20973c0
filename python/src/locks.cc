// Locks as context managers, and versions.
#include <algorithm>
#include <array>
#include <thread>

#include "python/src/bridge.h"

namespace tensord::python {
namespace {

struct One {
  nb::object tensor;
  bool writes;
  bool accepts_torn;
};

struct Several {
  std::vector<Tensor> read;
  std::vector<Tensor> write;
};

// Locks when it is entered. It can be entered again, nested and by several threads.
class Lock {
 public:
  Lock(std::variant<One, Several> target, Timeout timeout, bool is_on_gpu)
      : target_(std::move(target)), timeout_(timeout), is_on_gpu_(is_on_gpu) {}

  nb::object enter() {
    Entry entry;
    const One* const one = std::get_if<One>(&target_);
    const Tensor tensor = one != nullptr ? *nb::inst_ptr<Tensor>(one->tensor) : Tensor();
    call(Work::kShort, [&] {
      entry.guard = one != nullptr ? take(*one, tensor) : take(std::get<Several>(target_));
    });
    if (latest_) earlier_.push_back(std::move(*latest_));
    latest_ = std::move(entry);
    return one != nullptr ? one->tensor : nb::none();
  }

  void exit(bool failed) {
    if (!latest_) raise("InvalidArgument", "the lock is not held");
    // If none is this thread's, a generator has finished on another thread than it began on.
    for (auto other = earlier_.rbegin(); other != earlier_.rend() && !latest_->is_ours(); ++other) {
      if (other->is_ours()) std::swap(*other, *latest_);
    }
    if (is_on_gpu_) [[unlikely]] {
      // The release waits for the GPU, and other threads may use this object meanwhile.
      Guard guard = std::move(latest_->guard);
      pop();
      return call(Work::kLong, [&] { failed ? guard.abandon() : guard.release(); });
    }
    if (!failed) latest_->guard.release();
    pop();
  }

 private:
  // Only leaving the block normally completes a repair.
  struct Entry {
    Entry() = default;
    Entry(Entry&&) = default;
    Entry& operator=(Entry&&) = default;
    ~Entry() { guard.abandon(); }

    bool is_ours() const { return thread == std::this_thread::get_id(); }

    std::thread::id thread = std::this_thread::get_id();
    Guard guard;
  };

  void pop() {
    latest_.reset();
    if (earlier_.empty()) return;
    latest_ = std::move(earlier_.back());
    earlier_.pop_back();
  }

  Guard take(const One& one, const Tensor& tensor) const {
    return one.writes ? tensor.write({timeout_, one.accepts_torn})
                      : tensor.read({timeout_, one.accepts_torn});
  }
  Guard take(const Several& several) const { return lock(several.read, several.write, timeout_); }

  std::variant<One, Several> target_;
  Timeout timeout_;
  bool is_on_gpu_;
  std::optional<Entry> latest_;  // Apart, so that the usual case allocates nothing.
  std::vector<Entry> earlier_;
};

// The Python type is written against CPython directly. As a nanobind class, its bookkeeping and
// bound methods made a `with` block slower than multiprocessing's lock.
struct LockObject {
  PyObject header;
  Lock lock;
};

PyTypeObject* lock_type = nullptr;

Lock& lock_in(PyObject* object) { return reinterpret_cast<LockObject*>(object)->lock; }

nb::object new_lock(std::variant<One, Several> target, Timeout timeout, bool is_on_gpu) {
  PyObject* const object = PyObject_New(PyObject, lock_type);
  if (object == nullptr) throw nb::python_error();
  new (&lock_in(object)) Lock(std::move(target), timeout, is_on_gpu);
  return nb::steal(object);
}

void delete_lock(PyObject* object) noexcept {
  lock_in(object).~Lock();
  PyObject_Free(object);
  Py_DECREF(lock_type);
}

PyObject* enter_lock(PyObject* self, PyObject* /*unused*/) noexcept {
  return from_cpython([self] { return lock_in(self).enter(); });
}

PyObject* exit_lock(PyObject* self, PyObject* const* arguments, Py_ssize_t count) noexcept {
  return from_cpython([&] {
    lock_in(self).exit(count > 0 && arguments[0] != Py_None);
    return nb::none();
  });
}

nb::object make_lock_type() {
  const auto as_method = [](auto function) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
  };
  static std::array<PyMethodDef, 3> methods = {
      {{"__enter__", enter_lock, METH_NOARGS, nullptr},
       {"__exit__", as_method(exit_lock), METH_FASTCALL, nullptr},
       {}}};
  std::array<PyType_Slot, 4> slots = {
      {{Py_tp_doc, const_cast<char*>("Holds its locks inside a `with` block.")},
       {Py_tp_dealloc, reinterpret_cast<void*>(delete_lock)},
       {Py_tp_methods, methods.data()},
       {}}};
  PyType_Spec spec{
      "tensord._native.Lock", sizeof(LockObject), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
      slots.data()};
  lock_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (lock_type == nullptr) throw nb::python_error();
  return nb::borrow(reinterpret_cast<PyObject*>(lock_type));
}

// A StreamScope that ends with a `with` block, not with the object.
struct OpenScope {
  explicit OpenScope(std::uintptr_t stream) : scope(const_cast<void*>(to_address(stream))) {}

  std::optional<StreamScope> scope;
};

bool any_on_gpu(const std::vector<Tensor>& tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const Tensor& t) { return t.device().is_cuda(); });
}

template <bool kWrites>
nb::object lock_one(nb::pointer_and_handle<Tensor> self, nb::handle timeout,
                    nb::handle accepts_torn) {
  if (kWrites && self.p->readonly()) self.p->write().release();  // Raises here, not at the `with`.
  return new_lock(One{nb::borrow(self.h), kWrites, to_flag(accepts_torn)}, to_timeout(timeout),
                  self.p->device().is_cuda());
}

}  // namespace

void bind_locks(nb::module_& module, TensorClass& tensor) {
  module.attr("Lock") = make_lock_type();
  nb::class_<OpenScope>(module, "StreamScope")
      .def(nb::init<std::uintptr_t>())
      .def("close", [](OpenScope& self) { self.scope.reset(); });
  const auto timeout = any("timeout") = nb::none();
  tensor
      .def("write", lock_one<true>, timeout, nb::kw_only(), any("repair") = false,
           "The exclusive lock, for `with`, which yields this tensor. Leaving makes a new "
           "version.\n\n"
           "With `repair` it also locks a torn tensor, which leaving without an exception mends.")
      .def("read", lock_one<false>, timeout, nb::kw_only(), any("allow_torn") = false,
           "The shared lock, for `with`, which yields this tensor.")
      .def_prop_ro("version", &Tensor::version,
                   "How many write locks on the storage have been released.")
      .def_prop_ro("torn", &Tensor::torn,
                   "Whether a process died while writing, and nobody has mended it.")
      .def(
          "clear_torn",
          [](const Tensor& self) { call(Work::kShort, [held = self] { held.clear_torn(); }); },
          "Accepts a torn tensor's data as it is.")
      .def(
          "wait",
          [](const Tensor& self, nb::handle newer_than, nb::handle seconds) {
            const auto seen = newer_than.is_none() ? static_cast<std::int64_t>(self.version())
                                                   : to_integer(newer_than, "newer_than");
            if (seen < 0)
              raise("InvalidArgument", "newer_than is negative, but versions start at 0");
            return call(Work::kShort, [seen, held = self, limit = to_timeout(seconds)] {
              return held.wait(static_cast<std::uint64_t>(seen), limit);
            });
          },
          any("newer_than") = nb::none(), timeout,
          "Sleeps until the version is above `newer_than`, by default the present one, and returns "
          "it.");

  module.def(
      "lock",
      [](nb::handle read, nb::handle write, nb::handle seconds) {
        Several several{to_tensors(read, "read"), to_tensors(write, "write")};
        const bool is_on_gpu = any_on_gpu(several.read) || any_on_gpu(several.write);
        return new_lock(std::move(several), to_timeout(seconds), is_on_gpu);
      },
      any("read") = nb::tuple(), any("write") = nb::tuple(), timeout,
      "Several locks at once, for `with`, in an order that cannot deadlock.");
  module.def(
      "set_nested_lock_timeout",
      [](nb::handle seconds) { set_nested_lock_timeout(to_timeout(seconds)); }, any("seconds"),
      "How long a thread that holds a lock waits for an earlier one before it suspects a "
      "deadlock.");
}

}  // namespace tensord::python
