"""Waiting for a channel on an event loop.

A waiting task holds nothing, and no thread takes anything for it: it tries again whenever the
channel's descriptor is readable. Nothing is awaited between a try that succeeds and the caller's
next step, so a cancellation loses nothing.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

from tensord import _native, _tasks
from tensord._native import Message, Slot

T = TypeVar("T")
View = TypeVar("View", Slot, Message)

# Seconds. A reply that comes this soon is found by trying between turns of the loop, which is
# quicker than being woken by way of a thread.
_TRYING_TIME = 200e-6
# Seconds that tasks may go without a pause on a channel that never makes them wait.
_LONGEST_RUN = 1e-3


class End:
    """Where tasks wait: the sending or the receiving end of one handle."""

    def __init__(self, fileno: Callable[[], int], time_out: Callable[[float], NoReturn]) -> None:
        self._fileno = fileno
        self._time_out = time_out
        self._paused_at = 0.0

    async def wait_for(self, attempt: Callable[[], T | None], timeout: float) -> T:
        """The first result of `attempt` that is not None. Tasks get theirs in order of arrival."""
        line = _tasks.running_loop(), id(self)
        start = time.monotonic()
        is_due = start - self._paused_at > _LONGEST_RUN
        if not (is_due or _tasks.has_line(line)) and (result := attempt()) is not None:
            return result
        with _tasks.Place(line) as me:
            await (me.pause() if me.is_first else me.sleep(timeout))
            self._paused_at = woken_at = time.monotonic()
            while (result := attempt()) is None:
                now = time.monotonic()
                if now - start >= timeout:
                    self._time_out(timeout)
                if now - woken_at < _TRYING_TIME:
                    await me.pause()
                else:
                    await me.sleep_until_readable(self._fileno(), start + timeout - now)
                self._paused_at = time.monotonic()
            return result


class Pending(Generic[View]):
    """What send() and receive() return to `async with`."""

    def __init__(self, end: End, attempt: Callable[[], View | None], timeout: float | None) -> None:
        self._end = end
        self._attempt: Callable[[], View | None] = attempt
        self._timeout = _native.seconds(timeout)

    async def __aenter__(self) -> View:
        self._view: View = await self._end.wait_for(self._attempt, self._timeout)
        return self._view

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        self._view.__exit__(kind, error, trace)


async def next_message(end: End, loop: _native.Messages) -> Message:
    """The rest of Messages.__anext__."""
    try:
        return await end.wait_for(loop.poll, math.inf)
    except (KeyboardInterrupt, SystemExit):  # A signal, unlike a cancellation, may follow the poll.
        loop.give_back()
        raise
    finally:
        del loop  # A traceback must not keep it from learning how the loop ends.
