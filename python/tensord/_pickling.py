"""Pickling by reference. The names of the functions that unpickle are in the pickles."""

from __future__ import annotations

import functools
import math

from tensord import _native
from tensord._errors import InvalidArgument
from tensord._native import Tensor

_lifetime: float | None = 600.0


def set_pickle_lifetime(seconds: float | None) -> None:
    """Sets how long a pickle from this process keeps its tensor's memory if nobody loads it.

    The default is 10 minutes. None is the longest that the daemon allows, a year.
    """
    global _lifetime
    if seconds is not None and not (isinstance(seconds, int | float) and 0 <= seconds <= math.inf):
        raise InvalidArgument(f"the lifetime must be seconds or None, not {seconds!r}")
    _lifetime = seconds


def lifetime() -> float | None:
    return _lifetime


def reference_to(tensor: Tensor) -> tuple[bytes, bytes]:
    """The arguments for claim()."""
    return tensor._connection.socket, tensor._reference(_lifetime)


@functools.lru_cache(maxsize=8)
def connection_to(socket: bytes) -> _native.Connection:
    return _native.connect(socket, 10)


def claim(socket: bytes, reference: bytes) -> Tensor:
    return connection_to(socket).claim(reference)
