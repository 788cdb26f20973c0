"""Reading a checkpoint that has more than weights, without running any of its code.

PyTorch's `weights_only` refuses a whole file for one class that it has not been told to trust. We
trust none. Each gets a stand-in, which only records what the file would have built an object from.
Everyday values are then made from that record, and the rest can be refused, or skipped, by key.
"""

from __future__ import annotations

import datetime
import pickle
from _thread import get_ident
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tensord import _kinds
from tensord._kinds import CannotStore


class StandIn:
    """An object of the class, or the result of the function, that has the name."""

    name: ClassVar[str]
    thread: ClassVar[int]
    # PyTorch puts items only into real containers, so one that has items must become such.
    becomes: ClassVar[type | None] = None

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: object) -> Any:
        if get_ident() != cls.thread:  # What PyTorch trusts, it trusts in every thread.
            raise pickle.UnpicklingError(f"Unsupported global: {cls.name} is not an allowed global")
        if cls.becomes is not None:
            return cls.becomes()
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def revive(self) -> Any:
        """The value, whose contents may still be stand-ins."""
        name = _usual(self.name)
        if name not in _MAKERS:
            raise CannotStore(f"the {ascii(self.name)[1:-1]}")
        try:
            return _MAKERS[name](name, self.state, *map(_revived, self.arguments))
        except (
            ValueError,
            TypeError,
            LookupError,
            ArithmeticError,
            AttributeError,
            RecursionError,
        ) as error:
            raise CannotStore(f"the {self.name} ({error!r})") from None


def for_name(name: str) -> type[StandIn]:
    becomes = {"collections.defaultdict": dict}.get(name)
    return type(name, (StandIn,), {"name": name, "thread": get_ident(), "becomes": becomes})


def adapt(stand_ins: list[type[StandIn]], failure: Exception) -> bool:
    """Whether the failure was only that one of them has items. It then has room for them."""
    for stand_in in stand_ins:
        if stand_in.becomes is None and f"but got {stand_in!r}" in str(failure):
            stand_in.becomes = OrderedDict if "SETITEM" in str(failure) else list
            return True
    return False


def is_known(name: str) -> bool:
    return _usual(name) in _MAKERS or name in ("numpy.ndarray", "collections.defaultdict")


def _usual(name: str) -> str:
    """NumPy 2 and Python 3.13 have moved some."""
    return name.replace("._core.", ".core.").replace("._local.", ".")


def _revived(value: Any) -> Any:
    return value.revive() if isinstance(value, StandIn) else value


def _dtype(_name: str, state: Any, code: str, *_flags: bool) -> np.dtype[Any]:
    """NumPy's own __setstate__ would let a file pass pointers off as numbers."""
    _version, order, subarray, names, fields, size, _alignment, _flags, *metadata = state
    if subarray is not None:
        return np.dtype((_revived(subarray[0]), subarray[1]))
    if names is not None:
        formats, offsets = [_revived(fields[n][0]) for n in names], [fields[n][1] for n in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code in ("M8", "m8"):
        unit, count, *_ = metadata[0][1]
        code += "" if unit == b"generic" else f"[{count}{unit.decode()}]"
    dtype: np.dtype[Any] = np.dtype(order + code)
    return dtype


def _elements(dtype: np.dtype[Any], data: bytes, shape: tuple[int, ...], order: Any = "C") -> Any:
    if dtype.hasobject:
        raise CannotStore("NumPy's dtype object")
    if not data and dtype.itemsize == 0 and shape == ():
        return np.zeros(shape, dtype)
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _array(_name: str, state: Any, *_placeholders: object) -> Any:
    _version, shape, dtype, is_fortran, data = state
    return _elements(_revived(dtype), _revived(data), shape, "F" if is_fortran else "C")


def _called(name: str, _state: None, *arguments: object) -> Any:
    return _kinds.type_named(name)(*arguments)


def _path(name: str, _state: None, *parts: str) -> Any:
    return _called(name.replace(".WindowsPath", ".PureWindowsPath"), None, *parts)


def _namespace(name: str, state: Any) -> Any:
    return _kinds.join(name, state or {}, None)


def _deque(name: str, _state: None, items: Any = (), most: int | None = None) -> Any:
    return _kinds.join(name, items, most)


_MAKERS: dict[str, Callable[..., Any]] = {
    "argparse.Namespace": _namespace,
    "builtins.bytes": lambda _name, _state: b"",
    "builtins.frozenset": lambda _name, _state, items: frozenset(list.copy(items)),
    "builtins.range": _called,
    "builtins.slice": _called,
    "collections.deque": _deque,
    "datetime.date": _called,
    "datetime.datetime": _called,
    "datetime.timedelta": _called,
    "datetime.timezone": lambda _name, _state, *arguments: datetime.timezone(*arguments),
    "decimal.Decimal": _called,
    "fractions.Fraction": lambda name, _state, a, b: _called(name, None, a, b),
    "numpy.core.multiarray._reconstruct": _array,
    "numpy.core.multiarray.scalar": lambda _name, _state, dtype, data: _elements(dtype, data, ())[
        ()
    ],
    "numpy.dtype": _dtype,
    "pathlib.PosixPath": _path,
    "pathlib.PurePosixPath": _path,
    "pathlib.PureWindowsPath": _path,
    "pathlib.WindowsPath": _path,
    "types.SimpleNamespace": _namespace,
}
