// Locks as context managers, and versions.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <limits>

#include "client/tensor/lock_again.h"
#include "python/src/autograd.h"
#include "python/src/bridge.h"

namespace tensord::python {
namespace {

struct One {
  nb::object tensor;
  bool writes;
};

struct Several {
  std::vector<Tensor> read;
  std::vector<Tensor> write;
};

bool any_on_gpu(const std::vector<Tensor>& tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const Tensor& t) { return t.device().is_cuda(); });
}

double to_seconds(Timeout timeout) {
  return timeout.is_forever() ? std::numeric_limits<double>::infinity()
                              : std::chrono::duration<double>(timeout.duration()).count();
}

// What `with t.write()` yields. Most blocks drop it at once, and then the next gets the same
// object, which saves making one.
class LentHandle {
 public:
  nb::object lend(Tensor handle) {
    if (is_unseen()) {
      std::swap(*nb::inst_ptr<Tensor>(object_), handle);
    } else {
      Py_XSETREF(object_, new_instance<Tensor>(std::move(handle)).release().ptr());
    }
    return nb::borrow(object_);
  }

  // Call when a block ends. It keeps no tensor's memory after that.
  void take_back() noexcept {
    if (is_unseen()) {
      *nb::inst_ptr<Tensor>(object_) = Tensor();
    } else {
      Py_CLEAR(object_);
    }
  }

 private:
  bool is_unseen() const noexcept {
    return object_ != nullptr && Py_REFCNT(object_) == 1 &&
           *PyObject_GET_WEAKREFS_LISTPTR(object_) == nullptr;
  }

  PyObject* object_ = nullptr;
} lent;

// Locks when it is entered. It can be entered again, nested and by several threads or tasks.
class Lock {
 public:
  template <typename Target>
  Lock(Target target, const LockOptions& options) : target_(std::move(target)), options_(options) {}

  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  // A block that was never left has not finished its write.
  ~Lock() {
    if (count_ > 0) lent.take_back();
    for (; count_ > 0; --count_) guard(count_ - 1).tear();
  }

  const LockOptions& options() const noexcept { return options_; }

  Several tensors() const {
    const One* const one = std::get_if<One>(&target_);
    if (one == nullptr) return std::get<Several>(target_);
    return one->writes ? Several{{}, {tensor()}} : Several{{tensor()}, {}};
  }

  nb::object enter() {
    if (nb::object held = try_shortcut()) return held;
    LockContext context = context_to_extend();
    Guard taken = call(context, work_to_enter(), [this] { return take(); });
    return adopt(std::move(taken), std::move(context));
  }

  // An atomic tensor's write guard begins with a copy.
  Work work_to_enter() const {
    std::int64_t elements = 0;
    for (const Tensor& each : written()) elements += each.atomic() ? each.numel() : 0;
    return work_on(elements);
  }

  // Begins a block with a guard that has joined `context`, and returns what it yields.
  nb::object adopt(Guard taken, LockContext context) {
    try {
      is_on_gpu_ = is_on_gpu();
      set_current_context(std::move(context));
      nb::object held = target_.index() == 0 ? lent.lend(tensor().under(taken)) : nb::none();
      // A signal from the time of the wait must not interrupt the block, and tear for nothing.
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      (count_ == 0 ? first_ : more_.emplace_back()) = std::move(taken);
      ++count_;
      return held;
    } catch (...) {
      lent.take_back();
      taken.abandon();
      throw;
    }
  }

  void exit(PyObject* exception_type) {
    const auto end = exception_type == Py_None         ? &Guard::release
                     : is_interruption(exception_type) ? &Guard::tear
                                                       : &Guard::abandon;
    if (exception_type != Py_None && std::ranges::any_of(written(), &Tensor::atomic)) [[unlikely]]
      return undo(end);
    if (count_ == 1 && !is_on_gpu_) [[likely]] {
      count_ = 0;
      (first_.*end)();
      return lent.take_back();
    }
    Guard left = remove_guard();
    lent.take_back();
    if (is_on_gpu_) [[unlikely]]
      return call(Work::kLong, [&] { (left.*end)(); });  // It waits for the GPU.
    (left.*end)();
  }

 private:
  const Tensor& tensor() const { return *nb::inst_ptr<Tensor>(std::get<One>(target_).tensor); }
  Guard& guard(std::size_t index) { return index == 0 ? first_ : more_[index - 1]; }

  std::span<const Tensor> written() const {
    const One* const one = std::get_if<One>(&target_);
    if (one == nullptr) return std::get<Several>(target_).write;
    return {&tensor(), one->writes ? 1U : 0U};
  }

  void undo(void (Guard::*end)() noexcept) {
    Guard left = remove_guard();
    lent.take_back();
    call(Work::kLong, [&] { (left.*end)(); });
    tell_autograd_of_undo(written());
  }

  bool is_on_gpu() const {
    const Several* const all = std::get_if<Several>(&target_);
    return all != nullptr ? any_on_gpu(all->read) || any_on_gpu(all->write)
                          : tensor().device().is_cuda();
  }

  // For one free lock in host memory, outside any guard. Returns what the block gets, or null if
  // it took nothing.
  nb::object try_shortcut() {
    // As in adopt(), but first, since a handler may enter this very object.
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const One* const one = std::get_if<One>(&target_);
    if (one == nullptr || count_ > 0 || options_.allow_torn) return {};
    LockContext* const context = unshared_context();
    const Tensor& own = tensor();
    if (context == nullptr || !internal::try_lock_again(*context, own, one->writes, first_))
      return {};
    count_ = 1;
    try {
      return lent.lend(own.under(first_));
    } catch (...) {
      remove_guard().abandon();
      throw;
    }
  }

  // It begins with the GIL.
  Guard take() const {
    const One* const one = std::get_if<One>(&target_);
    if (one == nullptr) {
      const auto& [read, write] = std::get<Several>(target_);
      return lock(read, write, options_);
    }
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): it can be resized while we wait
    const Tensor own = tensor();
    return one->writes ? own.write({options_.timeout, options_.allow_torn})
                       : own.read({options_.timeout, options_.allow_torn});
  }

  // The latest that the caller is inside. If there is none, the block is being left in another
  // context than it began in, and any will do: they all have the same locks.
  Guard remove_guard() {
    if (count_ == 0) raise("InvalidArgument", "the lock is not held");
    std::size_t index = count_ - 1;
    if (count_ > 1) {
      const LockContext context = current_context();
      while (index > 0 && !context.is_inside(guard(index))) --index;
      if (!context.is_inside(guard(index))) index = count_ - 1;
    }
    Guard removed = std::move(guard(index));
    for (; index + 1 < count_; ++index) guard(index) = std::move(guard(index + 1));
    if (--count_ > 0) more_.pop_back();
    return removed;
  }

  std::variant<One, Several> target_;
  LockOptions options_;
  bool is_on_gpu_ = false;  // Known once it has been entered.
  std::size_t count_ = 0;
  Guard first_;  // Apart, so that the usual case allocates nothing.
  std::vector<Guard> more_;
};

// The Python type is written against CPython directly. As a nanobind class, its bookkeeping and
// bound methods made a `with` block slower than multiprocessing's lock.
struct LockObject {
  PyObject header;
  Lock lock;
};

PyTypeObject* lock_type = nullptr;

Lock& lock_in(PyObject* object) { return reinterpret_cast<LockObject*>(object)->lock; }

template <typename Target>
nb::object new_lock(Target target, const LockOptions& options) {
  PyObject* const object = PyObject_New(PyObject, lock_type);
  if (object == nullptr) throw nb::python_error();
  new (&lock_in(object)) Lock(std::move(target), options);
  return nb::steal(object);
}

// One `async with` on its way in. tensord._locks drives it.
struct Attempt {
  // None, or a tuple of what the block gets.
  nb::object poll() {
    if (!pending) raise("InvalidArgument", "the attempt is closed");
    LockContext context = current_context();
    std::optional<Guard> taken =
        call(context, lock_in(lock.ptr()).work_to_enter(), [this] { return pending->poll(); });
    if (!taken) return nb::none();
    return nb::make_tuple(lock_in(lock.ptr()).adopt(std::move(*taken), std::move(context)));
  }

  nb::object lock;
  std::optional<PendingLock> pending;
  bool is_nested;
};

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
    lock_in(self).exit(count > 0 ? arguments[0] : Py_None);
    return nb::none();
  });
}

PyObject* enter_lock_async(PyObject* self, PyObject* /*unused*/) noexcept {
  return from_cpython(
      [self] { return package_attribute("tensord._locks", "enter")(nb::handle(self)); });
}

PyObject* exit_lock_async(PyObject* self, PyObject* const* arguments, Py_ssize_t count) noexcept {
  return from_cpython([&] {
    lock_in(self).exit(count > 0 ? arguments[0] : Py_None);
    return package_attribute("tensord._locks", "hand_over")(nb::handle(self));
  });
}

PyObject* new_attempt(PyObject* self, PyObject* /*unused*/) noexcept {
  return from_cpython([self] {
    const Lock& lock = lock_in(self);
    Several all = lock.tensors();
    const bool is_nested = current_context().is_inside_any();
    PendingLock pending(std::move(all.read), std::move(all.write), lock.options());
    return nb::cast(Attempt{nb::borrow(self), std::move(pending), is_nested});
  });
}

PyObject* tensors_of_lock(PyObject* self, PyObject* /*unused*/) noexcept {
  return from_cpython([self] {
    const Several all = lock_in(self).tensors();
    return nb::make_tuple(all.read, all.write);
  });
}

PyCFunction as_method(auto* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

nb::object make_lock_type() {
  static std::array<PyMethodDef, 7> methods = {
      {{"__enter__", enter_lock, METH_NOARGS, nullptr},
       {"__exit__", as_method(exit_lock), METH_FASTCALL, nullptr},
       {"__aenter__", enter_lock_async, METH_NOARGS, nullptr},
       {"__aexit__", as_method(exit_lock_async), METH_FASTCALL, nullptr},
       {"_attempt", new_attempt, METH_NOARGS, nullptr},
       {"_tensors", tensors_of_lock, METH_NOARGS, nullptr},
       {}}};
  std::array<PyType_Slot, 4> slots = {
      {{Py_tp_doc, const_cast<char*>("Holds its locks inside a `with` or `async with` block.")},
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

// Tensor.write() or read(). They too bypass nanobind, which took a tenth of a `with` block.
template <bool kWrites>
PyObject* lock_tensor(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                      PyObject* keywords) noexcept {
  return from_cpython([&] {
    constexpr const char* kFlag = kWrites ? "repair" : "allow_torn";
    LockOptions options;
    bool is_known = count <= 1;
    if (count == 1) options.timeout = to_timeout(arguments[0]);
    for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
      PyObject* const keyword = PyTuple_GET_ITEM(keywords, i);
      if (count == 0 && PyUnicode_CompareWithASCIIString(keyword, "timeout") == 0) {
        options.timeout = to_timeout(arguments[i]);
      } else if (PyUnicode_CompareWithASCIIString(keyword, kFlag) == 0) {
        options.allow_torn = to_flag(arguments[count + i]);
      } else {
        is_known = false;
      }
    }
    if (!is_known) {
      PyErr_Format(PyExc_TypeError, "%s() takes only one timeout, and the keyword %s",
                   kWrites ? "write" : "read", kFlag);
      throw nb::python_error();
    }
    const Tensor& tensor =
        nb::inst_ready(self) ? *nb::inst_ptr<Tensor>(self) : to_tensor(self, "self");
    if (kWrites && tensor.readonly()) tensor.write().release();  // Raises here, not at the `with`.
    return new_lock(One{nb::borrow(self), kWrites}, options);
  });
}

void bind_lock_methods(TensorClass& tensor) {
  static std::array<PyMethodDef, 2> methods = {
      {{"write", as_method(lock_tensor<true>), METH_FASTCALL | METH_KEYWORDS,
        "write($self, /, timeout=None, *, repair=False)\n--\n\n"
        "The exclusive lock, for `with` or `async with`. Leaving makes a new version, and an\n"
        "interruption such as Ctrl-C or cancellation leaves the tensor torn. If it is\n"
        "atomic, that or any other exception undoes the block instead.\n\n"
        "It yields a handle whose ops are inside the lock from any thread or task. With\n"
        "`repair` it also locks a torn tensor, which leaving without an exception mends."},
       {"read", as_method(lock_tensor<false>), METH_FASTCALL | METH_KEYWORDS,
        "read($self, /, timeout=None, *, allow_torn=False)\n--\n\n"
        "The shared lock, for `with` or `async with`. It yields a handle, as write() does."}}};
  for (PyMethodDef& method : methods) {
    const nb::object bound =
        nb::steal(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(tensor.ptr()), &method));
    if (!bound.is_valid()) throw nb::python_error();
    tensor.attr(method.ml_name) = bound;
  }
}

std::uint64_t to_version(const Tensor& tensor, nb::handle newer_than) {
  if (newer_than.is_none()) return tensor.version();
  const std::int64_t version = to_integer(newer_than, "newer_than");
  if (version < 0) raise("InvalidArgument", "newer_than is negative, but versions start at 0");
  return static_cast<std::uint64_t>(version);
}

}  // namespace

void bind_locks(nb::module_& module, TensorClass& tensor) {
  module.attr("Lock") = make_lock_type();
  nb::class_<Attempt>(module, "Attempt")
      .def("poll", &Attempt::poll)
      .def("close", [](Attempt& self) { self.pending.reset(); })
      .def_ro("is_nested", &Attempt::is_nested)
      .def_prop_ro("timeout", [](const Attempt& self) {
        return to_seconds(lock_in(self.lock.ptr()).options().timeout);
      });
  nb::class_<OpenScope>(module, "StreamScope")
      .def(nb::init<std::uintptr_t>())
      .def("close", [](OpenScope& self) { self.scope.reset(); });
  bind_lock_methods(tensor);
  const auto timeout = any("timeout") = nb::none();
  tensor
      .def_prop_ro(
          "stale", &Tensor::stale,
          "Whether its name has been deleted, or given to another tensor.\n\n"
          "In the second case it can still be read, but a write or a wait raises Conflict.")
      .def_prop_ro("version", &Tensor::version,
                   "How many write locks on the storage have been released.")
      .def_prop_ro("torn", &Tensor::torn,
                   "Whether a writer died or was interrupted, and nobody has mended it.")
      .def(
          "clear_torn",
          [](const Tensor& self) { call(Work::kShort, [held = self] { held.clear_torn(); }); },
          "Accepts a torn tensor's data as it is.")
      .def(
          "wait",
          [](const Tensor& self, nb::handle newer_than, nb::handle seconds) {
            return call(Work::kShort,
                        [seen = to_version(self, newer_than), held = self,
                         limit = to_timeout(seconds)] { return held.wait(seen, limit); });
          },
          any("newer_than") = nb::none(), timeout,
          "Sleeps until the version is above `newer_than`, by default the present one, and returns "
          "it.")
      .def(
          "wait_async",
          [](nb::pointer_and_handle<Tensor> self, nb::handle newer_than, nb::handle seconds) {
            return package_attribute("tensord._locks", "wait")(
                self.h, to_version(*self.p, newer_than), to_seconds(to_timeout(seconds)));
          },
          any("newer_than") = nb::none(), timeout, "wait(), for `await`.");

  module.def(
      "lock",
      [](nb::handle read, nb::handle write, nb::handle seconds) {
        return new_lock(Several{to_tensors(read, "read"), to_tensors(write, "write")},
                        {to_timeout(seconds)});
      },
      any("read") = nb::tuple(), any("write") = nb::tuple(), timeout,
      "Several locks at once, for `with` or `async with`, in an order that cannot deadlock.");
  module.def(
      "lock_members",
      [](nb::handle read, nb::handle write, nb::handle seconds, nb::handle accepts_torn) {
        return new_lock(Several{to_tensors(read, "read"), to_tensors(write, "write")},
                        {to_timeout(seconds), to_flag(accepts_torn)});
      },
      any("read"), any("write"), any("timeout"), any("accepts_torn"));
  module.def(
      "set_nested_lock_timeout",
      [](nb::handle seconds) { set_nested_lock_timeout(to_timeout(seconds)); }, any("seconds"),
      "How long code that holds a lock waits for an earlier one before it suspects a "
      "deadlock.");
}

}  // namespace tensord::python
