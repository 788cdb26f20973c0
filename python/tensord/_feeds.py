"""Store.watch() and Store.follow(): a call without end, as something to iterate over.

A thread makes the call, and a native queue holds what it reports. The thread does not refer to the
object that the user has, so that dropping that can end it.
"""

from __future__ import annotations

import atexit
import math
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, NoReturn, TypeVar

from tensord import _imports, _native, _tasks
from tensord._errors import InvalidArgument, WrongType

if TYPE_CHECKING:
    from typing_extensions import Self

    Row = tuple[int, str, int]  # An event's type, name and revision.

Item = TypeVar("Item")
EventType = Literal["created", "published", "deleted", "unknown"]

_EVENT_TYPES: dict[int, EventType] = {1: "created", 2: "published", 3: "deleted"}


@dataclass(frozen=True)
class Event:
    """A change to a name: a tensor or a channel is "created", and a bundle "published".

    `revision` rises with every change in the store. For a publication it is the bundle's version.
    """

    type: EventType
    name: str
    revision: int


def _event(row: Row) -> Event:
    return Event(_EVENT_TYPES.get(row[0], "unknown"), *row[1:])


class _Run:
    """One call on its thread."""

    def __init__(self, what: str, call: Callable[[_native.Feed], None]) -> None:
        self.what = what
        self.queue = _native.Feed()
        self.error: BaseException | None = None  # What has ended the call, other than stop().
        self.has_raised = self.has_ended = self.is_stopped = False
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=self._main, args=(call,), name=f"tensord {what}", daemon=True
        )

    def start(self) -> None:
        _running.add(self)
        self._thread.start()

    def _main(self, call: Callable[[_native.Feed], None]) -> None:
        try:
            call(self.queue)
        except BaseException as error:
            if not self.is_stopped:
                self.error = error
        finally:
            self.has_ended = True
            self.queue.end()
            _running.discard(self)

    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def is_running_elsewhere(self) -> bool:
        is_ours = not self.is_inherited() and self._thread is not threading.current_thread()
        return is_ours and self._thread.is_alive()

    def stop(self) -> None:
        self.is_stopped = True
        self.queue.stop()

    def close(self) -> None:
        self.stop()
        if self.is_running_elsewhere():
            self._thread.join()

    def take(self, end: type[Exception]) -> Row | None:
        """None if there is nothing yet. Raises `end` once it is stopped."""
        if self.is_inherited():
            raise InvalidArgument(
                f"{self.what}: it belongs to the process that this one was forked from; start "
                "another here"
            )
        if self.is_stopped:
            raise end
        has_ended = self.has_ended  # Before the look, or the last rows could be missed.
        row = self.queue.take()
        if row is None and has_ended:
            self.has_raised = True
            raise self.error or end
        return row

    async def wait_async(self) -> None:
        await _tasks.Sleeper().sleep_until_readable(self.queue.descriptor, math.inf)


_running: set[_Run] = set()


@atexit.register
def _close_all() -> None:
    """A thread that ran on through the process's exit would use libraries that have ended."""
    runs = _running.copy()
    for run in runs:
        run.stop()
    for run in runs:
        run.close()


class _Feed(Generic[Item]):
    def __init__(self, run: _Run, item: Callable[[Row], Item]) -> None:
        self._run, self._item = run, item
        self._is_used = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    # In both, `del self` keeps it out of a traceback, which may last long after Ctrl-C or a
    # cancellation has left the loop. Nothing is awaited between taking a row and returning it.

    def __next__(self) -> Item:
        self._is_used = True
        try:
            while (row := self._run.take(StopIteration)) is None:
                self._run.queue.wait()
            return self._item(row)
        finally:
            del self

    async def __anext__(self) -> Item:
        self._is_used = True
        try:
            while (row := self._run.take(StopAsyncIteration)) is None:
                await self._run.wait_async()
            return self._item(row)
        finally:
            del self

    def close(self) -> None:
        """Ends it, and every loop over it, from any thread. It returns when the call has ended."""
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *details: object) -> None:
        import asyncio

        self._run.stop()
        while self._run.is_running_elsewhere():
            await asyncio.sleep(0.005)
        self.__exit__(kind)

    def __del__(self) -> None:
        self._run.stop()  # A collection can run under any lock, so it must not wait.

    def __reduce__(self) -> NoReturn:
        raise WrongType(f"{self._run.what}: it cannot be copied or pickled; pass the Store instead")

    def __repr__(self) -> str:
        return f"<tensord {self._run.what}>"


class Watch(_Feed[Event]):
    """The changes to names, for `for` and `async for`, from Store.watch().

    It runs until it is closed, its `with` block is left, or nothing refers to it.
    """


class Follower(_Feed[int]):
    """The versions that have been pulled, for `for` and `async for`, from Store.follow().

    It runs until it is closed, its `with` block is left, or nothing refers to it.
    """

    def __exit__(self, kind: object, *details: object) -> None:
        """Raises what has ended the following, unless a loop has been told."""
        run = self._run
        run.close()
        if kind is None and run.error and not (run.has_raised or run.is_inherited()):
            raise run.error

    def __del__(self) -> None:
        run = self._run
        is_wasted = not (self._is_used or run.is_stopped or run.has_ended or run.is_inherited())
        run.stop()
        if is_wasted:
            message = f"{run.what} has ended, since its result was dropped; use it in for or with"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def watch(connection: _native.Connection, prefix: str) -> Watch:
    is_ready = threading.Event()
    run = _Run(f"watch {prefix!r}", lambda queue: queue.watch(connection, prefix, is_ready.set))
    try:
        run.start()
        while not is_ready.wait(0.01):
            if run.error and not is_ready.is_set():
                raise run.error
        return Watch(run, _event)
    except BaseException:
        run.stop()
        raise


def follow(
    connection: _native.Connection, name: str, source: str, options: _native._PullOptions
) -> Follower:
    connection.check_pull(name, source, options)
    with _imports.lock:
        import logging
    log = logging.getLogger("tensord")

    def call(queue: _native.Feed) -> None:
        try:
            queue.follow(connection, name, source, (*options[:5], options[5] or log.warning))
        except Exception as error:
            if not run.is_stopped:
                log.error("%s; following has ended", error)  # There may be no loop to tell.
            raise

    run = _Run(f"follow {name!r} from {source!r}", call)
    try:
        run.start()
        return Follower(run, lambda row: row[2])
    except BaseException:
        run.stop()
        raise
