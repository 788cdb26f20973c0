"""Waiting for locks and versions on an event loop.

A waiting task holds nothing, and no thread takes anything for it: it tries again whenever it
wakes. So cancelling it loses nothing, and a lock is never held for a task that is not running.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from tensord._errors import Error, Timeout
from tensord._tasks import Place, Sleeper, has_any_line, running_loop, wake_first

if TYPE_CHECKING:
    import asyncio

    from tensord._native import Lock, Tensor

# Seconds. Other processes cannot wake the loop, and a waiter must show that it is still there.
_POLL_INTERVAL = 0.001
# Seconds that a watching thread may outlast the last task that needed it.
_WATCH_INTERVAL = 0.1


# The tasks of one loop that wait for a tensor's next version. One thread watches for them all.
_watches: dict[Hashable, set[Sleeper]] = {}


def _identity(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.name


def _line_for(lock: Lock[Any]) -> Hashable:
    return running_loop(), *(tuple(map(_identity, tensors)) for tensors in lock._tensors())


async def enter(lock: Lock[Any]) -> Any:
    """Lock.__aenter__."""
    attempt = lock._attempt()
    if entered := attempt.poll():
        return entered[0]
    # The first in line may be waiting for a lock that this task has already.
    line = object() if attempt.is_nested else _line_for(lock)
    with Place(line) as me, contextlib.closing(attempt):
        if not me.is_first:
            await me.sleep(attempt.timeout)
        while not (entered := attempt.poll()):
            await me.sleep(_POLL_INTERVAL)
        return entered[0]


async def hand_over(lock: Lock[Any]) -> None:
    """What is left of Lock.__aexit__ after the release: the next task need not wait to poll."""
    if has_any_line():
        wake_first(_line_for(lock))


async def wait(tensor: Tensor, newer_than: int, timeout: float) -> int:
    """Tensor.wait_async."""
    me = Sleeper()
    end = me.loop.time() + timeout
    key = me.loop, _identity(tensor)
    while True:
        seen = tensor.version
        with contextlib.suppress(Timeout):
            return tensor.wait(newer_than, timeout=0)
        if (left := end - me.loop.time()) <= 0:
            label = "an unnamed tensor" if tensor.name is None else repr(tensor.name)
            raise Timeout(f"{label} is still at version {seen} after {timeout:g} s")
        sleepers = _watches.setdefault(key, alone := {me})
        sleepers.add(me)
        try:
            if sleepers is alone:
                _start_watch(key, tensor, seen, me.loop)
            await me.sleep(left)
        finally:
            sleepers.discard(me)


def _start_watch(key: Hashable, tensor: Tensor, seen: int, loop: asyncio.AbstractEventLoop) -> None:
    sleepers = _watches[key]

    def wake_all() -> None:
        for sleeper in sleepers:
            sleeper.wake()

    def watch() -> None:
        with contextlib.suppress(Error):  # Each task finds out for itself.
            while sleepers and tensor.version <= seen and not loop.is_closed():
                with contextlib.suppress(Timeout):
                    tensor.wait(seen, _WATCH_INTERVAL)
        del _watches[key]
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(wake_all)

    try:
        threading.Thread(target=watch, name="tensord-wait", daemon=True).start()
    except RuntimeError:
        del _watches[key]
        raise


def thread_runs_tasks() -> bool:
    """Whether what this thread began must also end on it. In a pool of threads it need not."""
    greenlet = sys.modules.get("greenlet")
    return (
        running_loop() is not None
        or threading.current_thread() is threading.main_thread()
        or (greenlet is not None and greenlet.getcurrent().parent is not None)
    )
