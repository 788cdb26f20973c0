"""The methods of Slot and Message that are written in Python. Most stand for their tensor's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tensord import _imports
from tensord._native import Message, Slot, Tensor


@functools.cache
def envelopes() -> ModuleType:
    with _imports.lock:
        from tensord import _envelopes
    return _envelopes


def _state(self: Message, *, copy: bool = False) -> Any:
    """The state that put() was given. Its arrays and tensors are views, or with `copy` copies."""
    return envelopes().unpack(self, copy)


async def _enter(self: Slot | Message) -> Slot | Message:
    return self.__enter__()


async def _exit(self: Slot | Message, kind: object, error: object, trace: object) -> None:
    self.__exit__(kind, error, trace)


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
    "__aenter__": _enter,
    "__aexit__": _exit,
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
Message.state = _state  # type: ignore[method-assign]
