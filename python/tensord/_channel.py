"""Channels: bounded queues of preallocated slots, filled and read in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tensord import _native, _pickling, _pinning
from tensord._dtypes import DType
from tensord._errors import WrongType
from tensord._native import Message, Slot, Tensor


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


def _attribute(self: Slot | Message, name: str) -> Any:
    if name.startswith("_") or not hasattr(Tensor, name):
        raise AttributeError(f"a {type(self).__name__} has no attribute {name!r}")
    return getattr(self.tensor, name)


def _item(self: Slot | Message, key: Any) -> Tensor:
    return self._field(key) if isinstance(key, str) else self.tensor[key]


def _assign(self: Slot | Message, key: Any, value: Any) -> None:
    if not isinstance(key, str):
        self.tensor[key] = value
    elif isinstance(self, Slot):
        self._copy_field(key, value)
    else:
        self._field(key)[...] = value


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.tensor, name)(*args, **kwargs)


def _comparison(name: str) -> Callable[..., Any]:
    """Two messages are equal only if they are one, so that they can be looked for in a list."""
    compare = _forwarded(name)
    return lambda self, other: (
        NotImplemented
        if other is None or isinstance(other, Slot | Message)
        else compare(self, other)
    )


def _in_place(name: str) -> Callable[..., Any]:
    def apply(self: Slot | Message, other: object) -> Slot | Message:
        getattr(self.tensor, name)(other)
        return self

    return apply


_UPDATES = "add sub mul truediv floordiv pow mod matmul lshift rshift and or xor"

# Left to itself, Python would answer these by identity, or rebind the name to a private array.
_METHODS = {
    "__getattr__": _attribute,
    "__getitem__": _item,
    "__setitem__": _assign,
    "torch": lambda self: self.tensor.torch(),  # Quicker than by __getattr__.
    "pin_memory": lambda self: self,  # A DataLoader calls it, but that is up to the channel.
    "__bytes__": lambda self: bytes(self.tensor),
    **{name: _forwarded(name) for name in ("__array__", "__dlpack__", "__dlpack_device__")},
    **{f"__{name}__": _comparison(f"__{name}__") for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"__i{name}__": _in_place(f"__i{name}__") for name in _UPDATES.split()},
}
for _name, _method in _METHODS.items():
    setattr(Slot, _name, _method)
    setattr(Message, _name, _method)
