"""Store.latest: an object for the newest version of a bundle, rebuilt in the background.

Each Latest has a thread, which waits for a version, calls `make`, and puts the result in place with
one assignment. It holds the Latest's gate while it works. A fork and the interpreter's exit take
the gate too, and a request never does. While it waits, the thread has only a weak reference, so a
Latest can be dropped, and a forked child, where the thread's frames are never unwound, is left with
nothing that it cannot free.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import math
import numbers
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from tensord import _imports
from tensord._errors import (
    Closed,
    Error,
    InvalidArgument,
    NotFound,
    Timeout,
    Unavailable,
    WrongType,
)
from tensord._retired import Retired

if TYPE_CHECKING:
    from tensord._bundle import Bundle
    from tensord._store import Store

T = TypeVar("T")

# Seconds.
_LONGEST_WAIT = 1.0  # For a version, before the thread looks whether it is still needed.
_RETRY_PAUSE = 0.2  # After the store has failed.
_GATE_TIMEOUT = 10.0  # The `make` may be stuck, or be waiting for the very thread that forks.

_instances: set[weakref.ref[Latest[Any]]] = set()  # A WeakSet cannot be copied atomically.


class _Failure(NamedTuple):
    """Of `make`. It is text, since the exception would keep the version in memory."""

    version: int
    text: str


class _Wait(NamedTuple):
    pause: float
    newer_than: int
    timeout: float


class Latest(Generic[T]):
    """The object that `make` has built for a bundle's newest good version, from Store.latest().

    It is thread-safe, and goes on in a forked child. Dropping it closes it.
    """

    def __init__(self, store: Store, name: str, make: Callable[[Bundle], T]) -> None:
        if not callable(make):
            raise WrongType(f"make must be callable, not {type(make).__name__}")
        with contextlib.suppress(NotFound):
            store.versions(name)  # It refuses a bad name, and one that is not a bundle's.
        with _imports.lock:
            import logging

            _install_hooks()
        self._log = logging.getLogger("tensord")
        self._store, self._name, self._make = store, name, make
        self._ready: tuple[int, T] | None = None
        self._is_closed = False
        self._make_failure: _Failure | None = None
        self._store_failure: str | None = None
        self._lacks_thread: list[bool] = []  # Whoever pops the one item starts the thread.
        # The rest is under the gate.
        self._gate = _thread.RLock()
        self._retired = Retired()
        self._tried = 0  # The newest version that `make` has been given.
        self._store_id = 0  # Of the store that has numbered it.
        self._socket = 0, 0  # What identified the socket's file when that was last checked.
        self._is_making = False
        self._has_reported_absence = False
        _instances.add(weakref.ref(self, _instances.discard))
        self._start(may_have_news=True)

    def get(self, timeout: float | None = None) -> T:
        """The newest object that is ready. Call it once for a request, and keep the result.

        Only before the first is ready does it wait, for up to `timeout`, and then raise Timeout.
        If there is none because `make` or the store has failed, it raises Unavailable.
        """
        if timeout is not None:
            _check_timeout(timeout)
        if self._lacks_thread:
            self._start_late()
        ready = self._ready
        if ready is None or self._is_closed:
            ready = self._wait_for_first(math.inf if timeout is None else timeout)
        return ready[1]

    @property
    def version(self) -> int | None:
        """The version of what get() would give now, or None if nothing is ready."""
        ready = self._ready
        return None if ready is None or self._is_closed else ready[0]

    def close(self) -> None:
        """Stops following, and lets the object go. Requests keep what they have.

        A `make` that is running is not waited for, and its result is dropped.
        """
        self._is_closed = True
        scrap = Retired()  # The other belongs to the thread.
        scrap.add(self._ready)
        self._ready = None
        scrap.sweep(self)

    def __enter__(self) -> Latest[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise WrongType("a Latest cannot be pickled or copied; call store.latest() in each process")

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else f"version={self.version}"
        return f"tensord.Latest({self._name!r}, {state})"

    def _wait_for_first(self, timeout: float) -> tuple[int, T]:
        """It polls, since only time.sleep suits threads, greenlets, signals and forks alike."""
        start = time.monotonic()
        while not self._is_closed:
            failure = self._store_failure or self._standing_failure()
            if (ready := self._ready) is not None:
                return ready
            if failure is not None:
                raise Unavailable(f"latest {self._name!r}: nothing is ready, because {failure}")
            if (waited := time.monotonic() - start) >= timeout:
                why = "make is still running" if self._is_making else "has it been published?"
                raise Timeout(f"latest {self._name!r}: nothing is ready after {timeout:g} s; {why}")
            time.sleep(min(0.001 + waited / 20, 0.05, timeout - waited))
        raise Closed(f"latest {self._name!r}: it has been closed")

    def _standing_failure(self) -> str | None:
        """That of `make`, unless a version has been published since, which is worth the wait."""
        if (failure := self._make_failure) is None:
            return None
        with contextlib.suppress(Error):
            if self._store.versions(self._name)[-1] > failure.version:
                return None
        return failure.text

    def _start(self, may_have_news: bool) -> None:
        arguments = weakref.ref(self), self._gate, self._store, self._name, may_have_news
        _unpatched("_thread", "start_new_thread")(_follow, arguments)

    def _start_late(self) -> None:
        with contextlib.suppress(IndexError):
            self._lacks_thread.pop()
            self._start(may_have_news=True)

    def _resume_in_child(self) -> None:
        self._gate = _thread.RLock()
        if self._is_closed:
            return
        if self._is_making or self._lacks_thread:
            # This may be a child of `make` itself, where another `make` would fork without end.
            self._is_making, self._lacks_thread = False, [True]
        else:
            self._start(may_have_news=not self._tried)

    def _step(self, may_have_news: bool, store_failure: str | None) -> _Wait | None:
        """The thread's work between two waits. Returns the next wait, or None to end the thread."""
        self._retired.sweep(self)
        if store_failure is None and not self._is_closed:
            store_failure = _ask(lambda: self._catch_up(may_have_news))[1]
        if self._is_closed:
            self.close()  # For what a `make` has finished since.
            self._retired.sweep(self)
            self._retired = Retired()
            return None
        if store_failure is not None and self._store_failure is None:
            self._log.warning("latest %r: %s; it keeps trying", self._name, store_failure)
        self._store_failure = store_failure
        is_absent = not (may_have_news or store_failure or self._tried or self._ready)
        if is_absent and not self._has_reported_absence:
            self._has_reported_absence = True
            self._log.warning("latest %r: waiting for it to be published", self._name)
        timeout = min(self._retired.seconds_to_next_sweep(), _LONGEST_WAIT)
        return _Wait(0 if store_failure is None else _RETRY_PAUSE, self._tried, timeout)

    def _catch_up(self, may_have_news: bool) -> None:
        if self._finds_another_store():
            self._tried, self._make_failure = 0, None
        elif not may_have_news:
            return
        failure = self._adopt(self._store.bundle(self._name, newer_than=self._tried))
        if failure is not None and self._ready is None:
            _ask(self._fall_back)
        self._make_failure = failure

    def _finds_another_store(self) -> bool:
        """Versions start again in a store that has lost its memory. Its daemon has a new socket."""
        try:
            file = os.stat(self._store.socket)
        except OSError:
            return False
        socket = file.st_ino, file.st_ctime_ns
        if socket == self._socket:
            return False
        known = self._store_id
        self._store_id, self._socket = self._store.status().store_id, socket
        return self._store_id != known

    def _fall_back(self) -> None:
        """A worker that starts during a bad version has no last good one, but the store may."""
        tried_before = self._make_failure.version if self._make_failure else 0
        for version in reversed(self._store.versions(self._name)):
            if tried_before < version < self._tried and not (self._ready or self._is_closed):
                self._adopt(self._store.bundle(self._name, version=version))

    def _adopt(self, bundle: Bundle) -> _Failure | None:
        """Serves what `make` builds of it, or else reports why not."""
        scrap, failure = Retired(), None
        self._is_making = True
        try:
            made = self._make(bundle)
        except BaseException as error:  # Even SystemExit, which would only end this thread.
            scrap.add(error)  # Its frames have what was built so far.
            failure = self._report(bundle.version, error)
        else:
            before, self._ready = self._ready, (bundle.version, made)
            if before is not None:
                self._retired.add(before[1])
        self._is_making, self._tried = False, max(self._tried, bundle.version)
        scrap.sweep(self)
        return failure

    def _report(self, version: int, error: BaseException) -> _Failure:
        with _imports.lock:
            import traceback

        failure = f"make failed for version {version}"
        serving = "nothing is ready" if self.version is None else f"version {self.version} stays"
        # Not as exc_info, with which a handler that keeps its records would keep the version.
        details = "".join(traceback.format_exception(error)).rstrip()
        self._log.error("latest %r: %s, so %s\n%s", self._name, failure, serving, details)
        cause = "".join(traceback.format_exception_only(error)).strip()
        return _Failure(version, f"{failure}: {cause}")


def _follow(
    reference: weakref.ref[Latest[Any]],
    gate: _thread.RLock,
    store: Store,
    name: str,
    may_have_news: bool,
) -> None:
    failure = None
    while True:
        with gate:
            latest = reference()
            wait = None if latest is None else latest._step(may_have_news, failure)
            del latest
        if wait is None:
            return
        if wait.pause:
            _unpatched("time", "sleep")(wait.pause)
        # The bundle is dropped at once, and opened again under the gate.
        may_have_news, failure = _ask(
            functools.partial(store.bundle, name, wait.newer_than, wait.timeout)
        )


def _ask(call: Callable[[], object]) -> tuple[bool, str | None]:
    """Whether the store had a version, and what went wrong, if that is more than its absence."""
    try:
        call()
    except (NotFound, Timeout):
        return False, None
    except (Error, MemoryError) as error:
        return False, f"the store failed: {error}"
    return True, None


def _check_timeout(timeout: object) -> None:
    if not isinstance(timeout, numbers.Real):
        raise WrongType(f"the timeout must be seconds or None, not {type(timeout).__name__}")
    if not float(timeout) >= 0:
        raise InvalidArgument(f"the timeout must be 0 or more, or None for ever, not {timeout}")


def _unpatched(module: str, name: str) -> Any:
    """Under gevent a thread is a greenlet, whose waits and `make` would stop every request."""
    monkey = sys.modules.get("gevent.monkey")
    original = getattr(monkey, "get_original", None)
    return original(module, name) if original else getattr(sys.modules[module], name)


@functools.cache
def _install_hooks() -> None:
    """After importing logging: later hooks run first, and `make` may need what its hook locks."""
    os.register_at_fork(before=_shut_gates, after_in_parent=_open_gates, after_in_child=_resume)
    atexit.register(_stop_for_exit)


def _living() -> list[Latest[Any]]:
    return [latest for reference in _instances.copy() if (latest := reference()) is not None]


def _shut_gates() -> None:
    """Half a `make` would leave a child with held locks, half an import, or patched globals."""
    end = time.monotonic() + _GATE_TIMEOUT
    for latest in sorted(_living(), key=id):
        latest._gate.acquire(timeout=max(0, end - time.monotonic()))


def _open_gates() -> None:
    for latest in _living():
        with contextlib.suppress(RuntimeError):  # This thread did not get it.
            latest._gate.release()


def _resume() -> None:
    for latest in _living():
        latest._resume_in_child()


def _stop_for_exit() -> None:
    """A thread that is inside PyTorch when the interpreter ends aborts the process."""
    _shut_gates()
    for latest in _living():
        latest._store_failure = "the interpreter is exiting"
