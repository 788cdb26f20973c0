"""Pickling by reference, for multiprocessing and for x.reference().

The names of the functions that unpickle are in the pickles.
"""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import tensord
from tensord import _copies, _native, _queues
from tensord._errors import InvalidArgument
from tensord._native import Tensor

_lifetime: float | None = None


def set_pickle_lifetime(seconds: float | None) -> None:
    """Sets how long at most a reference from this process keeps its memory if nobody loads it.

    The default is None: for as long as this process lives, and then until the room is needed.
    """
    global _lifetime
    if seconds is not None and not (isinstance(seconds, int | float) and 0 <= seconds <= math.inf):
        raise InvalidArgument(f"the lifetime must be seconds or None, not {seconds!r}")
    _lifetime = seconds


def lifetime() -> float | None:
    return _lifetime


class Reference:
    """From x.reference(). Any pickler takes it by reference, and it loads as `x`."""

    def __init__(self, target: Any, reduce: Callable[[Any], Any]) -> None:
        self._target = target
        self._reduce = reduce

    def __reduce__(self) -> Any:
        return self._reduce(self._target)

    def __repr__(self) -> str:
        return f"{self._target!r}.reference()"


def reference_to(tensor: Tensor) -> tuple[bytes, bytes]:
    """The arguments for claim().

    What plain pickle has loaded is in no store. It never changes, so its values do as well.
    """
    socket = tensor._connection.socket
    if not socket and tensor.readonly:
        return socket, pickle.dumps(tensor)
    return socket, _native.make_reference(tensor, _lifetime, *_queues.route(socket))


def reduce_tensor(tensor: Tensor) -> Any:
    return claim, reference_to(tensor)


def reduce_bundle(bundle: tensord.Bundle) -> Any:
    socket = bundle._members.connection.socket
    if not socket and all(tensor.readonly for tensor in bundle.values()):
        return _copies.reduce_bundle(bundle)
    reference = _native.make_reference(bundle._members, _lifetime, *_queues.route(socket))
    return tensord._bundle._claim, (socket, reference)


def reduce_table(table: tensord.Table) -> Any:
    socket = table._handle.connection.socket
    if not socket:
        return table.__reduce__()
    reference = table._handle.reference(_lifetime, *_queues.route(socket))
    return tensord._table._claim, (socket, reference)


@functools.lru_cache(maxsize=8)
def connection_to(socket: bytes) -> _native.Connection:
    return _native.connect(socket, 10)


def claim(socket: bytes, reference: bytes) -> Tensor:
    tensor: Tensor = connection_to(socket).claim(reference) if socket else pickle.loads(reference)
    return tensor


def teach_multiprocessing() -> None:
    ForkingPickler.register(Tensor, reduce_tensor)
    ForkingPickler.register(tensord.Table, reduce_table)
    for kind in (tensord.Bundle, tensord.StagedBundle):
        ForkingPickler.register(kind, reduce_bundle)
