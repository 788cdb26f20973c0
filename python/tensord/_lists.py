"""Numbers and nested lists, which have no dtype of their own, as arrays that keep their values."""

from __future__ import annotations

import array
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np

from tensord._dtypes import NOT_IN_NUMPY, Kind, decode, encode, holder_of, kind_of, name_of
from tensord._errors import InvalidArgument

if TYPE_CHECKING:
    from numpy.typing import NDArray

    _Run: TypeAlias = list[Any] | NDArray[Any]  # Of Python's numbers, or an array.

_NUMBERS = (int, float, complex, np.generic)
_TYPED = (np.ndarray, str, bytes, bytearray, memoryview, array.array)
_DEFAULTS = {bool: "bool", int: "int64", float: "float32", complex: "complex64"}
_WIDER = {"float32": "float64", "complex64": "complex128"}
_MAX_DIMENSIONS = 32
_SATURATES_ABOVE = {"float8_e4m3fn": 464}  # It has no infinity to overflow to.


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether it is a sequence whose items have no common dtype."""
    return not isinstance(value, _TYPED) and isinstance(value, Sequence)


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS)


class Listed:
    """A number, or nested sequences of numbers and arrays.

    `read` gives the values of an array, in holder_of() its dtype, and that dtype.
    """

    def __init__(self, value: object, read: Callable[[Any], tuple[NDArray[Any], str]]) -> None:
        self._read = read
        self._runs: list[_Run] = []  # Every element, in row-major order.
        self._dtypes: set[str] = set()  # Of the arrays, and of NumPy's numbers.
        self._defaults: set[str] = set()  # PyTorch's, for Python's own numbers.
        self.shape = self._gather_item(value, 0)
        self.kind = max(map(kind_of, self._dtypes | self._defaults), default=Kind.BOOL)

    def _gather(self, items: Sequence[Any], depth: int) -> tuple[int, ...]:
        """Takes in the items, and returns their shape."""
        if depth > _MAX_DIMENSIONS:
            raise InvalidArgument(f"the list nests more than {_MAX_DIMENSIONS} deep")
        types = set(map(type, items))
        if self._take_numbers(items, types):
            return (len(items),)
        if types <= {list, tuple} and len(set(map(len, items))) == 1:  # Many rows at once.
            joined = list(itertools.chain.from_iterable(items))
            if self._take_numbers(joined, set(map(type, joined))):
                return len(items), len(items[0])
        shapes = {self._gather_item(item, depth) for item in items}
        if len(shapes) > 1:
            first, second, *_ = map(list, sorted(shapes))
            raise InvalidArgument(f"the list has items of the shapes {first} and {second}")
        return len(items), *shapes.pop()

    def _gather_item(self, item: object, depth: int) -> tuple[int, ...]:
        if is_list(item):
            return self._gather(item, depth + 1)
        if self._take_numbers([item], {type(item)}):
            return ()
        values, dtype = self._read(item)
        self._dtypes.add(dtype)
        if values.size:
            self._runs.append(values)
        return values.shape

    def _take_numbers(self, items: Sequence[Any], types: set[type]) -> bool:
        """Takes in the items if they are all numbers."""
        if not all(issubclass(each, _NUMBERS) for each in types):
            return False
        for each in types:
            if issubclass(each, np.generic):
                self._dtypes.add(name_of(each))
                items = [item.item() if type(item) is each else item for item in items]
            else:
                self._defaults.add(next(_DEFAULTS[t] for t in each.__mro__ if t in _DEFAULTS))
        if self._runs and isinstance(self._runs[-1], list):
            self._runs[-1].extend(items)
        elif items:
            self._runs.append(list(items))
        return True

    def bounds(self) -> tuple[Any, Any]:
        """The least and the greatest of 0 and the elements, which must be real."""
        ends = [0, *(end for run in self._runs for end in _ends(run))]
        return min(ends), max(ends)

    def dtype(self, wide: bool) -> str:
        """The dtype that PyTorch would give it. With `wide`, Python's floats count as float64."""
        defaults = self._defaults if self._defaults or self._dtypes else {"float32"}
        if wide or _pytorch_defaults_to_float64():
            defaults = {_WIDER.get(dtype, dtype) for dtype in defaults}
        dtypes = {d for d in self._dtypes | defaults if kind_of(d) >= min(self.kind, Kind.REAL)}
        if self.kind == Kind.INTEGER and dtypes & {"int64", "uint64"} and dtypes != {"uint64"}:
            signed = any(dtype.startswith("int") for dtype in dtypes)
            return "int64" if signed and self.bounds()[1] < 2**63 else "uint64"
        return dtypes.pop() if len(dtypes) == 1 else np.result_type(*map(holder_of, dtypes)).name

    def to_array(self, dtype: str) -> NDArray[Any]:
        """A copy in that dtype, or its bits if NumPy lacks it. Refuses what does not fit.

        As in PyTorch, floats round, and truncate to integers.
        """
        if self.kind == Kind.COMPLEX and kind_of(dtype) in (Kind.INTEGER, Kind.REAL):
            raise InvalidArgument(f"complex numbers do not fit in {dtype}")
        if len(self._runs) == 1 and isinstance(self._runs[0], list):
            return _converted(self._runs[0], dtype).reshape(self.shape)
        result = np.empty(math.prod(self.shape), NOT_IN_NUMPY.get(dtype, dtype))
        start = 0
        for run in self._runs:
            part = _converted(run, dtype)
            result[start : start + part.size].reshape(part.shape)[...] = part
            start += part.size
        return result.reshape(self.shape)


def _pytorch_defaults_to_float64() -> bool:
    default_dtype = getattr(sys.modules.get("torch"), "get_default_dtype", None)
    return default_dtype is not None and bool(default_dtype().itemsize == 8)


def _converted(run: _Run, dtype: str) -> NDArray[Any]:
    kind = kind_of(dtype)
    if kind == Kind.BOOL or (isinstance(run, np.ndarray) and name_of(run.dtype) == dtype):
        return np.asarray(run, dtype)
    return _as_integers(run, dtype) if kind == Kind.INTEGER else _as_floats(run, dtype)


def _as_integers(run: _Run, dtype: str) -> NDArray[Any]:
    limits = np.iinfo(dtype)
    for end in _ends(run):
        if not limits.min - 1 < end < limits.max + 1:
            raise _misfit(end, dtype)
    try:
        return np.asarray(run, dtype)
    except ValueError:  # min() and max() pass over a NaN.
        raise _misfit(math.nan, dtype) from None


def _as_floats(run: _Run, dtype: str) -> NDArray[Any]:
    """By way of double and single precision, as in PyTorch."""
    single = "complex64" if kind_of(dtype) == Kind.COMPLEX else "float32"
    try:
        values = np.asarray(run, _WIDER[single])
    except OverflowError:
        raise InvalidArgument(f"an integer does not fit in {dtype}") from None
    if dtype == _WIDER[single]:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        result = encode(values.astype(single), dtype)
    if dtype in _SATURATES_ABOVE:
        misfits = abs(values) > _SATURATES_ABOVE[dtype]
    else:
        misfits = np.isfinite(values) != np.isfinite(decode(result, dtype))
    if np.count_nonzero(misfits):
        raise _misfit(values[misfits][0], dtype)
    return result


def _misfit(value: complex, dtype: str) -> InvalidArgument:
    return InvalidArgument(f"the value {value} does not fit in {dtype}")


def _ends(run: _Run) -> tuple[Any, Any]:
    """The least and the greatest element, as Python's numbers, which compare exactly."""
    return (min(run), max(run)) if isinstance(run, list) else (run.min().item(), run.max().item())
