"""Finding our tensor behind an array or a torch tensor, and looking at one that may be torn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord import _edits, _native
from tensord._arrays import is_torch
from tensord._cuda import read_interface
from tensord._dtypes import NOT_IN_NUMPY, name_of
from tensord._errors import Error
from tensord._native import Export, Tensor


def peek(tensor: Tensor) -> NDArray[Any]:
    """An array over a tensor in host memory, torn or not. A dtype that NumPy lacks is its bits."""
    width, name = tensor.element_size(), tensor._dtype_name
    offset = tensor.storage_offset() * width if tensor.numel() else 0
    strides = [stride * width for stride in tensor.stride()]
    memory = np.asarray(memoryview(tensor._shared_export()))
    return np.ndarray(tensor.shape, NOT_IN_NUMPY.get(name, name), memory, offset, strides)


def handle(x: object) -> Tensor | None:
    """The Tensor with the same elements as a torch tensor or an array over our memory, else None.

    It has their storage's lock and version. It is also None for a view that no Tensor can express,
    such as a reversed array, or a copy-on-write view that has been edited.
    """
    if isinstance(x, Tensor):
        return x
    try:
        if isinstance(x, np.ndarray):
            if not x.dtype.isnative or any(stride % x.itemsize for stride in x.strides):
                return None
            if np.any(getattr(x, "mask", False)):
                return None
            strides = [stride // x.itemsize for stride in x.strides]
            return _view_at(x.ctypes.data, name_of(x.dtype), x.itemsize, x.shape, strides)
        if is_torch(x):
            if x.is_meta or x.is_conj() or x.is_neg():
                return None
            width = x.element_size()
            address = x.untyped_storage().data_ptr() + int(x.storage_offset()) * width
            return _view_at(address, name_of(x.dtype), width, x.shape, list(x.stride()))
        if hasattr(x, "__cuda_array_interface__"):
            return _view_at(*read_interface(x))
    except (Error, RuntimeError, ZeroDivisionError):
        pass  # A dtype or a layout that we do not have.
    return None


def shared_storage(export: Export | None) -> Tensor | None:
    """None for a copy-on-write view or a received message too, whose writes reach nobody."""
    if export is None or export.is_private or not export.storage.is_shared():
        return None
    return export.storage


def _view_at(
    address: int, dtype: str, width: int, shape: tuple[int, ...], strides: Sequence[int]
) -> Tensor | None:
    export = _native.find_export(address)
    if export is None or (address - export.address) % width:
        return None
    storage, start = export.storage, address - export.address
    typed = storage[: storage.numel() // width * width]._view_dtype(dtype)
    view = typed.as_strided(shape, strides, start // width)
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    edits = _edits.find(export, start, (reach + 1) * width if view.numel() else 0)
    return None if any(edits) else view
