"""Channels: bounded queues of preallocated slots, filled and read in place."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, cast

from tensord import _native, _notes, _pickling, _pinning
from tensord._async_with import is_entered
from tensord._channel_tasks import End, Pending
from tensord._dtypes import DType
from tensord._errors import Error, InvalidArgument, WrongType
from tensord._native import Message, Slot
from tensord._slots import envelopes
from tensord._tasks import running_loop

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(frozen=True)
class ChannelStatus:
    """A channel at one moment.

    `pending` messages wait for a receiver. Senders are `filling` slots, and `held` ones are read.
    `senders` counts the living processes that have sent.
    """

    pending: int
    filling: int
    held: int
    sent: int
    dropped: int
    closed: bool
    senders: int = 0
    subscribers: int = 0


class _Receiver:
    """What a channel and a subscription have in common."""

    def __init__(self, ring: _native.Ring, receiver: _native.Receiver) -> None:
        self._ring = ring
        self._receiver = receiver
        self._receiving_end = End(receiver.fileno, receiver.time_out)

    def receive(self, timeout: float | None = None) -> Message:
        """Waits for the oldest message, to read inside a `with` or an `async with` block.

        Raises Timeout, or Closed once the channel is closed and drained.
        """
        if running_loop() is not None and is_entered(sys._getframe().f_back):
            return cast(Message, Pending(self._receiving_end, self._receiver.poll, timeout))
        return self._receiver.receive(timeout)

    def get(self, timeout: float | None = None) -> Any:
        """Receives a free-form message, and returns a private copy of its state."""
        self._check_free_form()
        with self._receiver.receive(timeout) as message:
            return envelopes().unpack(message, True)

    async def get_async(self, timeout: float | None = None) -> Any:
        """As get(), but other tasks run while it waits. If it is cancelled, nothing is taken."""
        self._check_free_form()
        async with Pending(self._receiving_end, self._receiver.poll, timeout) as message:
            return message.state(copy=True)

    def _check_free_form(self) -> None:
        if self._ring.capacity is None:
            raise InvalidArgument("get: the channel has fixed fields; use receive()")

    def fileno(self) -> int:
        """For select() and event loops. Never read or close it.

        It is readable while a message waits, and once the channel is closed and drained. Then call
        receive(timeout=0), which raises Timeout if another receiver was quicker.
        """
        return self._receiver.fileno()

    def __iter__(self) -> Iterator[Message]:
        """Each message is consumed when the loop moves on or ends, but not by an interruption.

        It stays readable for as long as it is referenced.
        """
        return self._receiver.messages(self._receiving_end)

    def __aiter__(self) -> AsyncIterator[Message]:
        """As `for`. A cancellation is an interruption."""
        return self._receiver.messages(self._receiving_end)


class Subscription(_Receiver):
    """One subscriber of a broadcast channel, from Channel.subscribe(). Its messages are read-only.

    It lasts until it is closed, its `with` block is left, or nothing refers to it. It is
    thread-safe, but belongs to this process.
    """

    def close(self) -> None:
        """Senders no longer wait for it, and loops over it end. Its messages stay readable."""
        self._receiver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise WrongType("a subscription cannot be copied or pickled; pass its channel instead")

    def __repr__(self) -> str:
        return f"<tensord subscription to {self._ring.name or None!r}>"


class Channel(_Receiver):
    """A queue for any number of senders and receivers, from Store.channel().

    Each message goes to one receiver, or in a broadcast to every subscriber, and a sender's
    messages keep their order. Iterating receives until the channel is closed and drained. It is
    thread-safe, and pickles by reference.
    """

    def __init__(self, ring: _native.Ring) -> None:
        if not isinstance(ring, _native.Ring):
            raise WrongType("get a Channel from Store.channel()")
        super().__init__(ring, ring.receiver())
        self._sending_end = End(ring.fileno, ring.time_out)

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
    def broadcast(self) -> bool:
        """Whether each message goes to every subscriber."""
        return self._ring.broadcast

    @property
    def capacity(self) -> int | None:
        """The bytes that a free-form message may have. None if it has fields instead."""
        return self._ring.capacity

    @property
    def stale(self) -> bool:
        """Whether its name has since been deleted or rebound. It makes no call to the daemon."""
        return self._ring.stale

    @property
    def dropped(self) -> int:
        """How many messages have been dropped to make room."""
        return self.status().dropped

    def status(self) -> ChannelStatus:
        """Its counts. It makes no call to the daemon."""
        return ChannelStatus(*self._ring.status())

    def send(self, timeout: float | None = None, rows: int | None = None) -> Slot:
        """Waits for a slot, to fill inside a `with` or an `async with` block.

        Raises Timeout, or Closed. With `rows`, the message uses only that much of each field's
        first dimension.
        """
        if running_loop() is not None and is_entered(sys._getframe().f_back):
            attempt = partial(self._ring.try_send, rows)
            return cast(Slot, Pending(self._sending_end, attempt, timeout))
        return self._ring.send(timeout, rows)

    def put(
        self,
        state: object,
        timeout: float | None = None,
        *,
        skip: str | Iterable[str] | None = None,
    ) -> int:
        """Sends a copy of any state that Store.publish() takes. Returns its sequence number.

        The channel must be free-form. A state that is refused takes no slot.
        """
        members, metadata = _pack(state, skip)
        return self._ring.put(members, metadata, timeout)

    async def put_async(
        self,
        state: object,
        timeout: float | None = None,
        *,
        skip: str | Iterable[str] | None = None,
    ) -> int:
        """As put(), but other tasks run while it waits. If it is cancelled, nothing is sent."""
        attempt = partial(self._ring.try_put, *_pack(state, skip))
        return await self._sending_end.wait_for(attempt, _native.seconds(timeout))

    def subscribe(self) -> Subscription:
        """For a broadcast channel: gets every message that is sent from now on."""
        return Subscription(self._ring, self._ring.subscribe())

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

    def reference(self) -> _pickling.Reference:
        """As Tensor's. A channel has no values, so it also pickles by reference as it is."""
        return _pickling.Reference(self, Channel.__reduce__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _claim, (self._ring.connection.socket, self._ring.reference(_pickling.lifetime()))

    def __repr__(self) -> str:
        layout = f"capacity={self.capacity}" if self.capacity else f"fields={self.fields}"
        broadcast = ", broadcast=True" if self.broadcast else ""
        return f"tensord.Channel({self.name!r}, {layout}, slots={self.slots}{broadcast})"


def _pack(state: object, skip: str | Iterable[str] | None) -> tuple[dict[str, Any], dict[str, str]]:
    try:  # context() would take as long as the rest.
        members, metadata = envelopes().pack(
            state, [] if skip is None else _notes.keys_to_skip(skip)
        )
    except Error as error:
        raise type(error)(f"put: {error}") from None
    return members, metadata


def _claim(socket: bytes, reference: bytes) -> Channel:
    """Unpickles. Its name is in the pickles."""
    return Channel(_pickling.connection_to(socket).claim_channel(reference))
