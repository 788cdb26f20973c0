"""A bundle's members as torch tensors and NumPy arrays: views of them, or private copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensord import _imports
from tensord._arrays import snapshot
from tensord._cuda import wait_for_torch
from tensord._dtypes import NOT_IN_NUMPY, from_ml_dtypes
from tensord._errors import Unsupported

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from tensord._native import Export, Members, Tensor

    Dims = tuple[int, ...]


class Views:
    """As Tensor.torch() and Tensor.numpy() give them, except that a GPU's arrays are copies."""

    def __init__(self, members: Members, tensors: Mapping[str, Tensor]) -> None:
        self._members = members
        self._exports: dict[str, Export] = {}
        self._tensors = tensors
        self._copies = Copies(members, tensors)

    def keys(self) -> Mapping[str, Tensor]:
        return self._tensors

    def tensor(self, key: str) -> torch.Tensor:
        if not self._exports:
            _imports.require_torch("a torch tensor")
            with _imports.lock:
                from tensord._torch import view
            self._view = view
            self._exports = dict(zip(self._tensors, self._members.writable_exports(), strict=True))
        return self._view(self._tensors[key], self._exports[key])

    def array(self, key: str) -> NDArray[Any]:
        tensor = self._tensors[key]
        return self._copies.array(key) if tensor.is_cuda else tensor.numpy()


class Copies:
    """Each storage is copied once, so that ties and strides stay. The caller holds the locks."""

    def __init__(self, members: Members, tensors: Mapping[str, Tensor]) -> None:
        self._members = members
        self._tensors = tensors
        self._of_host: dict[str, NDArray[np.uint8]] = {}  # By key. They are all made at once.
        self._of_gpu: dict[tuple[int, int], NDArray[np.uint8]] = {}  # By the storage's place.
        self._torch_storages: dict[tuple[int, int], torch.UntypedStorage] = {}  # Likewise.

    def keys(self) -> Mapping[str, Tensor]:
        return self._tensors

    def tensor(self, key: str) -> torch.Tensor:
        _imports.require_torch("a torch tensor")
        import torch

        member = self._tensors[key]
        storage = member._storage()
        place = storage.data_ptr(), storage.numel()
        if place not in self._torch_storages or storage.numel() == 0:
            if storage.is_cuda:
                data = storage.torch().clone()
                wait_for_torch(storage.device)
            elif storage.numel() == 0:
                data = torch.empty(0, device="cpu")
            else:
                data = torch.from_numpy(self._bytes(key))
            self._torch_storages[place] = data.untyped_storage()
        return tensor_over(self._torch_storages[place], key, *_layout_of(member))

    def array(self, key: str) -> NDArray[Any]:
        return array_over(self._bytes(key), *_layout_of(self._tensors[key]))

    def _bytes(self, key: str) -> NDArray[np.uint8]:
        """The copy of the member's storage in host memory."""
        member = self._tensors[key]
        if member.is_cuda:
            storage = member._storage()
            place = storage.data_ptr(), storage.numel()
            if place not in self._of_gpu:
                self._of_gpu[place] = snapshot(storage).copy()
            return self._of_gpu[place]
        if not self._of_host:
            copies = self._members.private_copies(np.dtype(np.uint8))
            self._of_host = dict(zip(self._tensors, copies, strict=True))
        return self._of_host[key]


def _layout_of(member: Tensor) -> tuple[str, Dims, Dims, int]:
    return member._dtype_name, member.shape, member.stride(), member.storage_offset()


def tensor_over(
    storage: torch.UntypedStorage, key: str, name: str, shape: Dims, strides: Dims, offset: int
) -> torch.Tensor:
    """Of the dtype with that name. The strides and the offset count elements."""
    import torch

    dtype = getattr(torch, name, None)
    if dtype is None:
        raise Unsupported(f"{key!r} is {name}, which this PyTorch lacks")
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def array_over(
    storage: NDArray[np.uint8], name: str, shape: Dims, strides: Dims, offset: int
) -> NDArray[Any]:
    """Likewise."""
    dtype = from_ml_dtypes(name) if name in NOT_IN_NUMPY else np.dtype(name)
    if 0 in shape:
        return np.empty(shape, dtype)
    width = dtype.itemsize
    return np.ndarray(shape, dtype, storage, offset * width, [each * width for each in strides])
