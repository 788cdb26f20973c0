"""Finding our tensor behind an array or a torch tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensord import _native
from tensord._arrays import is_torch
from tensord._cuda import read_interface
from tensord._dtypes import name_of
from tensord._errors import Error
from tensord._native import Tensor


def handle(x: object) -> Tensor | None:
    """The Tensor with the same elements as a torch tensor or an array over our memory, else None.

    It has their storage's lock and version. It is also None for a view that no Tensor can express,
    such as a reversed array.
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


def _view_at(
    address: int, dtype: str, width: int, shape: tuple[int, ...], strides: Sequence[int]
) -> Tensor | None:
    export = _native.find_export(address)
    if export is None or (address - export.address) % width:
        return None
    storage = export.storage
    typed = storage[: storage.numel() // width * width]._view_dtype(dtype)
    return typed.as_strided(shape, strides, (address - export.address) // width)
