"""Channels: bounded queues of preallocated slots, filled and read in place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tensord import _native, _pickling, _pinning
from tensord._dtypes import DType
from tensord._errors import WrongType
from tensord._native import Message, Slot


@dataclass(frozen=True)
class ChannelStatus:
    """A channel at one moment.

    `pending` messages wait for a receiver. Senders are `filling` slots, and `held` ones are read.
    """

    pending: int
    filling: int
    held: int
    sent: int
    dropped: int
    closed: bool


class Channel:
    """A queue for any number of senders and receivers, from Store.channel().

    Each message goes to one receiver, and a sender's messages keep their order. Iterating receives
    until the channel is closed and drained. It is thread-safe, and pickles by reference.
    """

    def __init__(self, ring: _native.Ring) -> None:
        if not isinstance(ring, _native.Ring):
            raise WrongType("get a Channel from Store.channel()")
        self._ring = ring

    @property
    def name(self) -> str | None:
        """The name that it was opened or created by, or None."""
        return self._ring.name or None

    @property
    def fields(self) -> dict[str, tuple[tuple[int, ...], DType]]:
        """Each field's shape and dtype. Given a shape, it has one with an empty key."""
        return {key: (shape, DType(dtype)) for key, shape, dtype in self._ring.fields()}

    @property
    def slots(self) -> int:
        """How many messages it has room for."""
        return self._ring.slots

    @property
    def overflow(self) -> Literal["block", "drop_oldest"]:
        """What a sender does when no slot is free."""
        return "drop_oldest" if self._ring.drops_oldest else "block"

    @property
    def dropped(self) -> int:
        """How many messages have been dropped to make room."""
        return self.status().dropped

    def status(self) -> ChannelStatus:
        """Its counts. It makes no call to the daemon."""
        return ChannelStatus(*self._ring.status())

    def send(self, timeout: float | None = None, rows: int | None = None) -> Slot:
        """Waits for a slot, to fill inside a `with` block. Raises Timeout, or Closed.

        With `rows`, the message uses only that much of each field's first dimension.
        """
        return self._ring.send(timeout, rows)

    def receive(self, timeout: float | None = None) -> Message:
        """Waits for the oldest message, to read inside a `with` block.

        Raises Timeout, or Closed once the channel is closed and drained.
        """
        return self._ring.receive(timeout)

    def close_send(self) -> None:
        """Ends sending, for everyone. Slots that are being filled can still be committed."""
        self._ring.close_send()

    def pin_memory(self) -> Channel:
        """What this object receives from now on is in memory that is registered with CUDA.

        That costs a copy of each message, and lets it go to a GPU with `non_blocking=True`, even
        past the end of its block. Returns this channel. Raises Unsupported without CUDA.
        """
        _pinning.pin(self._ring.pin)
        return self

    def __iter__(self) -> Iterator[Message]:
        """Each message is consumed when the loop moves on or ends, but not by an interruption.

        It stays readable for as long as it is referenced.
        """
        return self._ring.messages()

    def reference(self) -> _pickling.Reference:
        """As Tensor's. A channel has no values, so it also pickles by reference as it is."""
        return _pickling.Reference(self, Channel.__reduce__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _claim, (self._ring.connection.socket, self._ring.reference(_pickling.lifetime()))

    def __repr__(self) -> str:
        return f"tensord.Channel({self.name!r}, fields={self.fields}, slots={self.slots})"


def _claim(socket: bytes, reference: bytes) -> Channel:
    """Unpickles. Its name is in the pickles."""
    return Channel(_pickling.connection_to(socket).claim_channel(reference))
