"""What tasks on an event loop wait with. Nothing here imports asyncio."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Awaitable, Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncio


def running_loop() -> asyncio.AbstractEventLoop | None:
    module = sys.modules.get("asyncio.events")
    return module._get_running_loop() if module is not None else None


class Sleeper:
    """A task that can be woken early."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop = sys.modules["asyncio"].get_running_loop()
        self._woken: asyncio.Future[None] | None = None

    async def sleep(self, seconds: float) -> None:
        self._woken = self.loop.create_future()
        timer = self.loop.call_later(seconds, self.wake) if seconds < math.inf else None
        try:
            await self._woken
        finally:
            if timer is not None:
                timer.cancel()

    def pause(self) -> Awaitable[None]:
        """Lets the loop take one turn."""
        pause: Awaitable[None] = sys.modules["asyncio"].sleep(0)
        return pause

    async def sleep_until_readable(self, descriptor: int, seconds: float) -> None:
        own = os.dup(descriptor)  # A loop has one reader for each.
        try:
            self.loop.add_reader(own, self.wake)
            await self.sleep(seconds)
        finally:
            self.loop.remove_reader(own)
            os.close(own)

    def wake(self) -> None:
        if self._woken is not None and not self._woken.done() and not self.loop.is_closed():
            self._woken.set_result(None)


# The tasks of one loop that want the same thing, oldest first. Only the first of them tries.
_lines: dict[Hashable, dict[Sleeper, None]] = {}


class Place(Sleeper):
    """A task's place in a line, for a `with` block. It is woken when it becomes the first."""

    def __init__(self, line: Hashable) -> None:
        super().__init__()
        self._key = line
        self.is_first = False  # On arrival.

    def __enter__(self) -> Place:
        line = _lines.setdefault(self._key, {})
        self.is_first = not line
        line[self] = None
        return self

    def __exit__(self, *details: object) -> None:
        del _lines[self._key][self]
        if _lines[self._key]:
            wake_first(self._key)
        else:
            del _lines[self._key]


def has_line(key: Hashable) -> bool:
    return key in _lines


def has_any_line() -> bool:
    return bool(_lines)


def wake_first(key: Hashable) -> None:
    if line := _lines.get(key):
        next(iter(line)).wake()
