"""What tasks on an event loop wait with. Nothing here imports asyncio."""

from __future__ import annotations

import math
import sys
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

    def wake(self) -> None:
        if self._woken is not None and not self._woken.done() and not self.loop.is_closed():
            self._woken.set_result(None)
