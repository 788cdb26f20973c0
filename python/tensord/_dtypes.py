"""Dtypes, and their counterparts in NumPy and PyTorch."""

from __future__ import annotations

import enum
import functools
import sys
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tensord import _imports, _native
from tensord._errors import Error, Unsupported, WrongType

if TYPE_CHECKING:
    from collections.abc import Hashable
    from typing import TypeAlias

    import torch
    from numpy.typing import NDArray

    DTypeLike: TypeAlias = str | type | np.dtype[Any] | torch.dtype

# An element of these is a byte, which holds parts of several values.
_PACKED = ("float4_e2m1fn_x2", "float6_e2m3fn_packed", "float6_e3m2fn_packed")
# These are stored, viewed and copied, but their values are never read.
OPAQUE = ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", *_PACKED)

# NumPy has these at most through ml_dtypes. The values are integers of the same size.
NOT_IN_NUMPY = {"bfloat16": "uint16"} | dict.fromkeys(
    ("float8_e4m3fn", "float8_e5m2", *OPAQUE), "uint8"
)

_BUILT_IN = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class Kind(enum.IntEnum):
    """In order of promotion."""

    BOOL = 0
    INTEGER = 1
    REAL = 2
    COMPLEX = 3


class DType(str):
    """A dtype's name, such as "float32". It equals PyTorch's and NumPy's dtype too."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        try:
            return str.__eq__(self, name_of(other))
        except Error:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def is_dtype(value: object) -> bool:
    """Whether it is of one of the types that name_of() takes."""
    torch_dtype = getattr(sys.modules.get("torch"), "dtype", ())
    return isinstance(value, (str, type, np.dtype, torch_dtype))


def name_of(dtype: object) -> str:
    """The canonical name of a dtype that is given in any of the usual ways."""
    if isinstance(dtype, str):
        return _native.canonical_dtype(dtype)
    if isinstance(dtype, type) and dtype in _BUILT_IN:
        return _BUILT_IN[dtype]
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        return _name_of_numpy(cast("Hashable", dtype))
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        return _native.canonical_dtype(str(dtype))
    raise WrongType(f"a dtype must be a name, or NumPy's or PyTorch's dtype, not {dtype!r}")


@functools.lru_cache(maxsize=64)
def _name_of_numpy(dtype: Any) -> str:
    try:
        return _native.canonical_dtype(np.dtype(dtype).name)
    except TypeError:
        raise WrongType(f"{dtype!r} is not a concrete dtype") from None


def holder_of(name: str) -> str:
    """The narrowest of NumPy's own dtypes that holds every value of this one."""
    return "float32" if name in NOT_IN_NUMPY else name


@functools.cache
def kind_of(name: str) -> Kind:
    letter = np.dtype(holder_of(name)).kind
    return {"b": Kind.BOOL, "f": Kind.REAL, "c": Kind.COMPLEX}.get(letter, Kind.INTEGER)


def encode(values: NDArray[Any], name: str) -> NDArray[Any]:
    """The values in that dtype, or its bits if NumPy lacks it."""
    if name not in NOT_IN_NUMPY:
        return values.astype(name, copy=False)
    bits = _native.Tensor._encode(values.astype("float32", copy=False).tobytes(), name)
    return np.frombuffer(bits, NOT_IN_NUMPY[name]).reshape(values.shape)


def decode(encoded: NDArray[Any], name: str) -> NDArray[Any]:
    """The values, in holder_of(name), of what encode() gives."""
    if name not in NOT_IN_NUMPY:
        return encoded
    floats = _native.Tensor._decode(encoded.tobytes(), name)
    return np.frombuffer(floats, "float32").reshape(encoded.shape)


def numpy_dtype(name: str) -> np.dtype[Any]:
    return from_ml_dtypes(name) if name in NOT_IN_NUMPY else np.dtype(name)


def from_ml_dtypes(name: str) -> np.dtype[Any]:
    """NumPy's dtype for one of NOT_IN_NUMPY."""
    if name in _PACKED:
        raise Unsupported(f'NumPy has no {name}; use .view("uint8") for its bytes')
    try:
        with _imports.lock:
            import ml_dtypes
    except ImportError:
        last = '.view("uint8") for its bytes' if name in OPAQUE else "convert with .float()"
        raise Unsupported(
            f"NumPy has no {name}; install ml_dtypes, use .torch(), or {last}"
        ) from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype
