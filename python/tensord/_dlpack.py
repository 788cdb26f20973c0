"""Lending a Tensor through DLPack."""

from __future__ import annotations

import math

import numpy as np

from tensord import _views
from tensord._errors import InvalidArgument
from tensord._native import Tensor

_CPU = (1, 0)
_READ_ONLY, _IS_COPIED = 1, 2  # The flags of a versioned capsule.


def capsule(
    tensor: Tensor,
    stream: object,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    """Tensor.__dlpack__. On a GPU our work has finished, so the stream has nothing to wait for."""
    own_device = tensor.__dlpack_device__()
    device = own_device if dl_device is None else tuple(dl_device)
    if device not in (own_device, _CPU):
        raise BufferError(f"a tensor on {tensor.device} cannot be lent to DLPack's device {device}")
    if device != own_device and copy is False:
        raise BufferError("a tensor on a GPU reaches the CPU only as a copy")
    if not tensor.is_cuda and stream not in (None, -1):
        raise InvalidArgument("a tensor on the CPU has no stream")
    if device == _CPU and (copy or tensor.is_cuda):
        return _private_copy(tensor, max_version)

    flags = _IS_COPIED if copy else _READ_ONLY if tensor.readonly else 0
    if copy:
        tensor = tensor.clone()  # The store is our only allocator on a GPU.
    # Read-only memory is copy-on-write even so, since PyTorch ignores the flag.
    export = tensor._writable_export()
    # The offset is folded into the address, because consumers ignore DLPack's byte_offset.
    address = export.address + tensor.storage_offset() * tensor.element_size()
    return tensor._dlpack_capsule(export, address, tensor.stride(), own_device, max_version, flags)


def _private_copy(tensor: Tensor, max_version: tuple[int, int] | None) -> object:
    if tensor.is_cuda:
        memory = np.frombuffer(tensor._row_major_bytes(), np.uint8).copy()
    else:
        with tensor.read():
            memory = _views.peek(tensor).copy(order="C")
    strides = [math.prod(tensor.shape[d + 1 :]) for d in range(tensor.ndim)]
    address = memory.ctypes.data
    return tensor._dlpack_capsule(memory, address, strides, _CPU, max_version, _IS_COPIED)
