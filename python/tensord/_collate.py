"""A table's rows as PyTorch's batches.

PyTorch's default collate function stacks every array, which fails if their lengths differ. So a
DataLoader gets rows of a class of ours, for which that function is told to call collate() here.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data._utils import collate as pytorch

from tensord._dtypes import NOT_IN_NUMPY


class Sample(dict[str, Any]):
    """One row. It pickles as a plain dict."""

    __slots__ = ()
    ragged: ClassVar[frozenset[str]]  # The keys of the fields whose lengths vary.

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


@functools.cache
def sample_class(ragged: frozenset[str]) -> type[Sample]:
    return type("Sample", (Sample,), {"__slots__": (), "ragged": ragged})


def collate(batch: Sequence[Sample], *, collate_fn_map: Any = None) -> dict[str, Any]:
    """A tensor for each fixed field, and a list for each other. The rows may have been edited."""
    collated: dict[str, Any] = {}
    for key in batch[0]:
        values = [sample[key] for sample in batch]
        are_arrays = all(type(value) is np.ndarray for value in values)
        if key in batch[0].ragged:
            collated[key] = _tensors(values) if are_arrays else values
        elif are_arrays and len({value.shape for value in values}) == 1:
            collated[key] = _tensor(np.array(values))
        else:
            collated[key] = pytorch.collate(values, collate_fn_map=collate_fn_map)
    return collated


def as_torch(columns: Mapping[str, Any]) -> dict[str, Any]:
    """For what a table gives for several rows."""

    def converted(column: Any) -> object:
        if isinstance(column, np.ndarray):
            return _tensor(column)
        return _tensors(column) if column and isinstance(column[0], np.ndarray) else column

    return {key: converted(column) for key, column in columns.items()}


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    name = array.dtype.name
    if array.dtype.kind in "biuc" or name not in NOT_IN_NUMPY:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(NOT_IN_NUMPY[name])).view(getattr(torch, name))


def _tensors(rows: list[NDArray[Any]]) -> list[torch.Tensor]:
    """They share a storage, since a worker needs a file descriptor for each one that it sends."""
    if len({(row.ndim, row.shape[1:], row.dtype) for row in rows}) > 1 or rows[0].ndim == 0:
        return [_tensor(row.copy()) for row in rows]
    return list(torch.split(_tensor(np.concatenate(rows)), [len(row) for row in rows]))


pytorch.default_collate_fn_map[Sample] = collate
