"""Tables: rows that any number of processes append and read."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias, overload

from tensord import _columns, _copies, _imports, _native, _pickling
from tensord._columns import Field
from tensord._dtypes import DType
from tensord._errors import WrongType, context
from tensord._native import Tensor

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike

    from tensord._dtypes import DTypeLike

    FieldSpec: TypeAlias = (
        tuple[int | Sequence[int | None] | None, DTypeLike] | type[str] | type[bytes]
    )


class Table:
    """Rows with fields of numbers, text or bytes, from Store.table().

    Rows never change, and a killed appender leaves all of its rows or none. With a capacity it is
    a ring, whose index 0 is the oldest row that it has kept. It is thread-safe, is a map-style
    dataset for PyTorch, and pickles as a Tensor does.
    """

    def __init__(self, handle: _native.TableHandle) -> None:
        if not isinstance(handle, _native.TableHandle):
            raise WrongType("get a Table from Store.table()")
        self._handle = handle

    @property
    def name(self) -> str | None:
        """The name that it was opened or created by, or None."""
        return self._handle.name or None

    @property
    def fields(self) -> dict[str, FieldSpec]:
        """As Store.table() takes them, with each shape as a tuple."""
        return {
            key: (shape, DType(dtype)) if isinstance(dtype, str) else dtype
            for key, shape, dtype in self._handle.fields()
        }

    @property
    def capacity(self) -> int | None:
        """How many rows it keeps, or None if it grows."""
        return self._handle.capacity

    @property
    def appended(self) -> int:
        """How many rows it has ever been given. Only in a ring is that more than its length."""
        return self._handle.appended

    @property
    def stale(self) -> bool:
        """Whether its name has been deleted, or given to another table."""
        return self._handle.stale

    def append(self, rows: Mapping[str, Any] | Any, timeout: float | None = None) -> int:
        """Adds all of the rows, or none. Returns `appended` as it was just before.

        `rows` has an array or a list for each field, or is a table or a batch of Arrow, pandas or
        Polars. A number that does not fit its field is refused. The timeout is for other appenders.
        """
        if type(rows) is not dict:
            with context(f"append {self.name!r}" if self.name else "append"):
                rows = _columns.as_dict(rows, self._fields())
        return self._handle.append(rows, timeout)

    def wait(self, rows: int, timeout: float | None = None) -> int:
        """Waits until `appended` is at least `rows`, and returns it. Raises Timeout."""
        return self._handle.wait(rows, timeout)

    def __len__(self) -> int:
        return self._handle.size()

    @overload
    def __getitem__(self, key: str) -> Tensor: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(
        self, key: SupportsIndex | slice | ArrayLike | torch.Tensor
    ) -> dict[str, Any]: ...
    def __getitem__(self, key: object) -> Any:
        """A row, several rows, or one field of them all.

        An integer gives a dict of read-only NumPy views, str and bytes. A slice, a mask or a list
        of indices gives a dict of copies: an array for each fixed field, and a list for each other.
        The key of a fixed field gives a read-only Tensor. A ring gives only copies.
        """
        return self._handle.item(key)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Copies of those rows, for PyTorch's DataLoader."""
        if "torch.utils.data" not in sys.modules:
            return self._handle.rows(indices, dict)
        _imports.require_torch("a DataLoader")
        with _imports.lock:
            from tensord import _collate
        ragged = frozenset(field.key for field in self._fields() if field.is_variable)
        return self._handle.rows(indices, _collate.sample_class(ragged))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The rows that there are now."""
        if self.capacity is not None:
            return iter(self._handle.rows(slice(None), dict))
        return map(self._handle.item, range(len(self)))

    def __contains__(self, key: object) -> bool:
        """Whether it has a field with that key."""
        return key in self.fields

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The rows that there are now, for pyarrow, Polars and the like. It needs pyarrow."""
        _imports.require_pyarrow()
        with _imports.lock:
            from tensord import _arrow
        return _arrow.table_of(self._handle).__arrow_c_stream__(requested_schema)

    def reference(self) -> _pickling.Reference:
        """What any pickler takes by reference, and loads as this. Plain pickle stores values."""
        return _pickling.Reference(self, _pickling.reduce_table)

    def __reduce__(self) -> Any:
        return _copies.reduce_table(self)

    def __copy__(self) -> Table:
        return self

    def __deepcopy__(self, memo: object) -> Table:
        return _copies.clone_table(self)

    def __repr__(self) -> str:
        """It waits for no lock, so that a debugger can always show it."""
        rows = min(self.appended, self.capacity or sys.maxsize)
        ring = "" if self.capacity is None else f", capacity={self.capacity}"
        return f"tensord.Table({self.name!r}, fields={self.fields}{ring}, {rows} rows)"

    def _fields(self) -> list[Field]:
        return [*map(Field._make, self._handle.fields())]


def _claim(socket: bytes, reference: bytes) -> Table:
    """Unpickles. Its name is in the pickles."""
    return Table(_pickling.connection_to(socket).claim_table(reference))
