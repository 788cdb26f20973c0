"""What a table is given: its fields, columns to append and indices to read.

The native module takes the usual forms by itself, and asks here about the others.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tensord import _imports
from tensord._arrays import Description, as_number, describe_numpy, is_array, read_array
from tensord._dtypes import NOT_IN_NUMPY, name_of
from tensord._errors import InvalidArgument, OutOfRange, WrongType, context
from tensord._lists import is_list

if TYPE_CHECKING:
    from numpy.typing import NDArray

    # An array of rows and None, or an array of items and each row's offset among them.
    Chunk: TypeAlias = tuple[object, NDArray[np.int64] | None]


class Field(NamedTuple):
    """A variable shape begins with None. Text and bytes have str or bytes for a dtype."""

    key: str
    shape: tuple[Any, ...]
    dtype: str | type[str] | type[bytes]

    @property
    def is_variable(self) -> bool:
        return self.shape[:1] == (None,)

    @property
    def item_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.is_variable else self.shape


class Chunks(list["Chunk"]):
    """A column in Arrow's layout."""


def parse_fields(fields: object) -> list[Field]:
    if not isinstance(fields, Mapping):
        raise WrongType(f"fields must be a dict, not {type(fields).__name__}")
    parsed = []
    for key, spec in fields.items():
        with context(f"field {key!r}"):
            if spec is str or spec is bytes:
                parsed.append(Field(key, (), spec))
            elif isinstance(spec, tuple | list) and len(spec) == 2:
                shape = tuple(spec[0]) if is_list(spec[0]) else (spec[0],)
                parsed.append(Field(key, shape, name_of(spec[1])))
            else:
                raise WrongType(f"it must be (shape, dtype), str or bytes, not {spec!r}")
    return parsed


def as_dict(rows: object, fields: list[Field]) -> dict[str, object]:
    """The columns of any mapping, or of anything that Arrow can take."""
    if isinstance(rows, Mapping):
        return dict(rows)
    if not _speaks_arrow(rows):
        raise WrongType(
            f"the rows must be a dict with a column for each field, or an Arrow table or batch, "
            f"not {type(rows).__name__}"
        )
    _imports.require_pyarrow()
    with _imports.lock:
        from tensord import _arrow
    return _arrow.columns_of(rows, fields)


def as_rows_or_chunks(column: Any, spec: tuple[Any, ...]) -> list[Any]:
    """A plain list of a column's rows, or else Chunks."""
    field = Field(*spec)
    if isinstance(column, Chunks):
        return column
    if isinstance(column, getattr(sys.modules.get("pandas"), "Series", ())):
        column = np.asarray(column)  # Arrow would take each NaN for a null.
    elif _speaks_arrow(column):
        _imports.require_pyarrow()
        with _imports.lock:
            from tensord import _arrow
        return _arrow.chunks_of(column, field)
    has_numbers = isinstance(field.dtype, str)
    is_objects = isinstance(column, np.ndarray) and column.dtype.kind in "OSUT"
    if has_numbers and not is_objects and (is_array(column) or hasattr(column, "__array__")):
        return Chunks([(column, None)])
    is_single = isinstance(column, str | bytes | bytearray) or getattr(column, "ndim", 1) == 0
    if is_single or isinstance(column, Mapping | Set) or not isinstance(column, Iterable):
        raise WrongType(
            f"it must be a list or an array of rows, not {type(column).__name__}; "
            "put a single row in a list"
        )
    return list(column)


def is_one_index(key: object) -> bool:
    """For whatever has __index__."""
    if getattr(key, "ndim", 0) != 0:
        return False
    if type(number := as_number(key)) in (bool, float, complex):
        raise WrongType(f"a row's index must be an integer, not {type(number).__name__}")
    return True


def as_indices(which: Any, size: int) -> NDArray[np.int64]:
    """Integers, or a mask with a bool for each of that many rows."""
    if isinstance(which, tuple):
        raise WrongType("a table takes one index; give a list for several rows, as table[[0, 5]]")
    if not (is_list(which) or is_array(which)):
        raise WrongType(
            f"a table is indexed by a field's key, an integer, a slice or a list of integers, not "
            f"by {type(which).__name__}"
        )
    try:
        indices = np.asarray(which) if is_list(which) else read_array(which)[0]
    except (TypeError, ValueError) as error:
        raise WrongType(f"the indices must be integers: {error}") from None
    if indices.ndim != 1:
        raise InvalidArgument(f"the indices must have one dimension, not {indices.ndim}")
    if indices.dtype == bool:
        if len(indices) != size:
            raise OutOfRange(f"the mask has {len(indices)} elements, but there are {size} rows")
        return np.flatnonzero(indices)
    if indices.size and indices.dtype.kind not in "iu":
        raise WrongType(f"the indices must be integers of up to 64 bits, not {indices.dtype}")
    if indices.size and indices.dtype == np.uint64 and indices.max() >= size:
        raise OutOfRange(f"the index {indices.max()} is out of range for {size} rows")
    return np.ascontiguousarray(indices, np.int64)


def _speaks_arrow(value: object) -> bool:
    return hasattr(value, "__arrow_c_stream__") or hasattr(value, "__arrow_c_array__")


def from_buffers(
    fields: Iterable[tuple[Any, ...]],
    buffers: Iterable[tuple[NDArray[np.uint8], NDArray[np.int64] | None]],
) -> dict[str, object]:
    """Columns from what TableHandle.buffers() gives."""
    columns: dict[str, object] = {}
    for field, (values, offsets) in zip(map(Field._make, fields), buffers, strict=True):
        dtype = field.dtype if isinstance(field.dtype, str) else "uint8"
        columns[field.key] = Chunks([(described(values, dtype, field.item_shape), offsets)])
    return columns


def described(data: NDArray[np.uint8], dtype: str, item_shape: tuple[int, ...]) -> Description:
    """Whole items of that shape, from their bytes. NumPy need not have the dtype."""
    items = data.view(NOT_IN_NUMPY.get(dtype, dtype)).reshape(-1, *item_shape)
    return describe_numpy(items, dtype)
