"""Between tables and Arrow.

A shape is nested lists of fixed sizes, inside a large list if its length varies. A dtype that Arrow
lacks is bytes of a fixed size, with the dtype's name in the field's metadata.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord._columns import Chunks, Field, described
from tensord._dtypes import NOT_IN_NUMPY, name_of
from tensord._errors import InvalidArgument, OutOfMemory, Unsupported, context
from tensord._native import TableHandle

DTYPE_KEY = b"tensord.dtype"
CAPACITY_KEY = b"tensord.capacity"

_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)


@contextlib.contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except pa.ArrowMemoryError as error:
        raise OutOfMemory(str(error)) from None
    except pa.ArrowException as error:
        raise InvalidArgument(str(error)) from None


def table_of(handle: TableHandle) -> pa.Table:
    """Over the table's own memory, except for bools, which Arrow packs into bits."""
    arrays, fields = [], []
    for spec, (values, offsets) in zip(handle.fields(), handle.buffers(), strict=True):
        field = Field(*spec)
        arrays.append(_array_of(field, values, offsets))
        note = {DTYPE_KEY: field.dtype} if _arrow_lacks(field.dtype) else None
        fields.append(pa.field(field.key, arrays[-1].type, metadata=note))
    ring = None if handle.capacity is None else {CAPACITY_KEY: str(handle.capacity)}
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields, ring))


def _array_of(field: Field, values: Any, offsets: Any) -> pa.Array:
    if not isinstance(field.dtype, str):
        kind = pa.large_string() if field.dtype is str else pa.large_binary()
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
        return pa.Array.from_buffers(kind, len(offsets) - 1, buffers)
    if field.dtype == "bool":
        array = pa.array(values != 0)
    else:
        width = _width_of(field.dtype)
        kind = pa.binary(width) if _arrow_lacks(field.dtype) else pa.from_numpy_dtype(field.dtype)
        array = pa.Array.from_buffers(kind, len(values) // width, [None, pa.py_buffer(values)])
    for size in reversed(field.item_shape):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    if offsets is None:
        return array
    bounds = pa.Array.from_buffers(pa.int64(), len(offsets), [None, pa.py_buffer(offsets)])
    return pa.LargeListArray.from_arrays(bounds, array)


def _arrow_lacks(dtype: object) -> bool:
    return dtype in NOT_IN_NUMPY or dtype in ("complex64", "complex128")


def _width_of(dtype: str) -> int:
    return np.dtype(NOT_IN_NUMPY.get(dtype, dtype)).itemsize


def flattened(table: pa.Table) -> pa.Table:
    """With a column for each part of a struct, under keys joined with dots."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def field_for(column: pa.Field) -> Field:
    """The field that holds such a column. Raises Unsupported if there is none."""
    kind, shape = _plain(column.type), list[int | None]()
    if _noted_dtype(column) is None and (text := _text_class(kind)) is not None:
        return Field(column.name, (), text)
    if isinstance(kind, _LISTS):
        kind, shape = _plain(kind.value_type), [None]
    while isinstance(kind, pa.FixedSizeListType | pa.FixedShapeTensorType):
        shape += kind.shape if isinstance(kind, pa.FixedShapeTensorType) else [kind.list_size]
        kind = _plain(kind.value_type)
    if (dtype := _dtype_of(kind, _noted_dtype(column))) is None:
        raise Unsupported(f"no field can hold {column.type}")
    return Field(column.name, tuple(shape), dtype)


def columns_of(rows: object, fields: list[Field]) -> dict[str, object]:
    """The columns of a table or a batch. The native module refuses what is missing or extra."""
    with translated_errors():
        whole = pa.table(rows)
        table = flattened(whole)
    by_key = {field.key: field for field in fields}
    # pandas writes each NaN as a null, and adds an index that is not a plain range as a column.
    pandas = whole.schema.pandas_metadata or {}
    had_nans = {
        note.get("field_name")
        for note in pandas.get("columns", ())
        if note.get("numpy_type") in ("float16", "float32", "float64")
    }
    columns: dict[str, object] = {}
    for column, values in zip(table.schema, table.columns, strict=True):
        key = column.name
        if key in columns:
            raise InvalidArgument(f"field {key!r} is given twice")
        if key in by_key:
            if key in had_nans and pa.types.is_floating(column.type) and values.null_count:
                values = values.fill_null(pa.scalar(math.nan).cast(column.type))
            with context(f"field {key!r}"):
                columns[key] = chunks_of(values, by_key[key], _noted_dtype(column))
        elif not (pandas and re.fullmatch(r"__index_level_\d+__", key)):
            columns[key] = None
    return columns


def chunks_of(values: object, field: Field, noted_dtype: str | None = None) -> Chunks:
    with translated_errors():
        is_whole = isinstance(values, pa.ChunkedArray) or hasattr(values, "__arrow_c_stream__")
        arrays = pa.chunked_array(values).chunks if is_whole else [pa.array(values)]
        return Chunks(_chunk_of(array, field, noted_dtype) for array in arrays if len(array))


def _chunk_of(array: pa.Array, field: Field, noted_dtype: str | None) -> tuple[object, Any]:
    def refusal() -> InvalidArgument:
        wanted = f"{field.dtype} {list(field.shape)}" if has_numbers else field.dtype.__name__  # type: ignore[union-attr]
        return InvalidArgument(f"it is {wanted}, but the column is {given}")

    given, array, has_numbers = array.type, _decoded(array), isinstance(field.dtype, str)
    if not isinstance(field.dtype, str):
        if _text_class(array.type) is not field.dtype:
            raise refusal()
        array = array.cast(pa.large_string() if field.dtype is str else pa.large_binary())
        _, bounds, data = array.buffers()
        offsets = np.frombuffer(bounds, np.int64, len(array) + 1, 8 * array.offset)
        return np.frombuffer(data or b"", np.uint8), np.require(offsets, requirements="A")

    row_offsets, sizes = None, list(field.shape)
    while sizes:
        if isinstance(array.type, pa.FixedShapeTensorType) and sizes[0] is not None:
            if sizes != array.type.shape:
                raise refusal()
            array, sizes = array.storage, []
        elif isinstance(array.type, (*_LISTS, pa.FixedSizeListType)):
            lengths = pc.list_value_length(array).to_numpy()
            if (size := sizes.pop(0)) is None:
                row_offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            elif len(others := lengths[lengths != size]):
                raise InvalidArgument(f"a list has {others[0]} items, where the shape has {size}")
        else:
            raise refusal()
        array = _decoded(array.flatten())
    if len(array) == 0:  # Lists that are all empty have no type for their items.
        return np.empty((0, *field.item_shape), np.uint8), row_offsets
    if (dtype := _dtype_of(array.type, noted_dtype)) is None:
        raise refusal()
    if dtype == "bool":
        return array.to_numpy(zero_copy_only=False).reshape(-1, *field.item_shape), row_offsets
    width = _width_of(dtype)
    data = np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)
    return described(data, dtype, field.item_shape), row_offsets


def _plain(kind: pa.DataType) -> pa.DataType:
    """The type of what _decoded() gives."""
    if isinstance(kind, pa.DictionaryType):
        return _plain(kind.value_type)
    if isinstance(kind, pa.FixedShapeTensorType):
        if (order := kind.permutation) and order != sorted(order):
            raise Unsupported("its tensors are not row-major")
        return kind
    return _plain(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def _decoded(array: pa.Array) -> pa.Array:
    while array.type != _plain(array.type):
        is_dictionary = isinstance(array, pa.DictionaryArray)
        array = array.dictionary_decode() if is_dictionary else array.storage
    if array.null_count:
        raise InvalidArgument("it has nulls, which a table cannot hold; fill or drop them first")
    return array


def _text_class(kind: pa.DataType) -> type[str] | type[bytes] | None:
    if kind in _TEXTS:
        return str
    return bytes if kind in _BYTES or pa.types.is_fixed_size_binary(kind) else None


def _noted_dtype(column: pa.Field) -> str | None:
    note = (column.metadata or {}).get(DTYPE_KEY)
    return None if note is None else name_of(note.decode(errors="replace"))


def _dtype_of(kind: pa.DataType, noted: str | None) -> str | None:
    if noted is not None and _arrow_lacks(noted) and kind == pa.binary(_width_of(noted)):
        return noted
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind) if pa.types.is_integer(kind) or kind == pa.bool_() else None
