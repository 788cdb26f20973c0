"""PyTorch tensors over our memory. Importing this teaches PyTorch that they are shared already.

Left alone, `module.share_memory()` and every multiprocessing queue would copy such a storage into
PyTorch's own shared memory, and silently move the sender's tensors there. Storages that are not
ours are passed on to PyTorch untouched. A copy-on-write storage is not shared, since nobody else
sees its writes: PyTorch may move it, and a queue sends a reference with the edits beside it.
"""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions
from torch.utils.dlpack import from_dlpack

from tensord import _autograd, _edits, _native, _pickling
from tensord._errors import Unsupported
from tensord._native import Export, Tensor
from tensord._views import shared_storage

Storage = torch.UntypedStorage


def view(tensor: Tensor, export: Export) -> torch.Tensor:
    """The same elements, with no copy. `export` is of the tensor's storage."""
    try:
        return _native.counted_view(_storage_of(export), tensor)
    except AttributeError:
        if hasattr(torch, tensor._dtype_name):
            raise
    raise Unsupported(
        f'PyTorch {torch.__version__} has no {tensor._dtype_name}; use .view("uint8") for its bytes'
    )


def like(tensor: torch.Tensor, copy: Tensor) -> torch.Tensor:
    """What `tensor` is to its storage, over the storage of `copy`."""
    with torch.inference_mode(tensor.is_inference()):
        result = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        storage = _storage_of(copy._writable_export())
        result.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        result = result.conj() if tensor.is_conj() else result
        return torch._neg_view(result) if tensor.is_neg() else result


def _export_behind(storage: Storage) -> Export | None:
    """Our storage that holds this one's bytes, if there is one."""
    return (
        _native.find_export(storage.data_ptr()) if storage.device.type in ("cpu", "cuda") else None
    )


def is_ours(storage: Storage) -> bool:
    return _export_behind(storage) is not None


def start_of(tensor: Tensor, size: int) -> Storage:
    """That many of the first bytes of its storage."""
    return _part_of(tensor._writable_export(), 0, size)


def _is_shared_by_us(storage: Storage) -> bool:
    return shared_storage(_export_behind(storage)) is not None


def _storage_of(export: Export) -> Storage:
    """One torch storage for each of ours, so that ties survive and torch.save writes no more."""
    if export.torch_storage is not None:
        cached: Storage | None = Storage._new_with_weak_ptr(export.torch_storage.cdata)
        if cached is not None:
            return cached
    storage = _part_of(export, 0, export.storage.numel())
    export.torch_storage = reductions.StorageWeakRef(storage)  # type: ignore[no-untyped-call]
    return storage


def _part_of(export: Export, start: int, size: int) -> Storage:
    if size == 0:
        return torch.empty(0, device=export.storage.device).untyped_storage()
    if export.storage.is_cuda:
        return from_dlpack(export.storage[start : start + size]).untyped_storage()
    return torch.frombuffer(export, dtype=torch.uint8, offset=start, count=size).untyped_storage()


def rebuild_storage(
    socket: bytes, reference: bytes, start: int, size: int, *edits: _edits.Edit
) -> Storage:
    """Unpickles. Its name is in the pickles."""
    export = _pickling.claim(socket, reference)._writable_export()
    _edits.apply(export, edits)
    return _storage_of(export) if size == export.storage.numel() else _part_of(export, start, size)


def _teach_pytorch() -> None:
    reduce_theirs = ForkingPickler._extra_reducers[Storage]  # type: ignore[attr-defined]
    reduce_their_tensor: Any = reductions.reduce_tensor
    share_theirs: Any = Storage.share_memory_
    is_theirs_shared = Storage.is_shared

    def reduce(storage: Storage) -> Any:
        export = _export_behind(storage)
        if export is None:
            return reduce_theirs(storage)
        part = (storage.data_ptr() - export.address, storage.nbytes())
        edits = _edits.find(export, *part)
        return rebuild_storage, (*_pickling.reference_to(export.storage), *part, *edits)

    def share_memory_(self: Storage, *args: Any, **kwargs: Any) -> Any:
        return self if _is_shared_by_us(self) else share_theirs(self, *args, **kwargs)

    def is_shared(self: Storage) -> bool:
        return _is_shared_by_us(self) or is_theirs_shared(self)

    def reduce_tensor(tensor: torch.Tensor) -> Any:
        """PyTorch would ask the driver for a handle of its own, without reducing the storage."""
        plain = tensor.layout == torch.strided and not tensor.is_nested
        ours = plain and _export_behind(tensor.untyped_storage()) is not None
        if not ours or (tensor.requires_grad and not tensor.is_leaf):
            return reduce_their_tensor(tensor)
        if not tensor.is_cuda:
            return _autograd.rebuild_watched, reduce_their_tensor(tensor)
        layout = (tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.requires_grad)
        arguments = type(tensor), tensor._typed_storage(), layout  # type: ignore[no-untyped-call]
        return _autograd.rebuild_watched, (reductions.rebuild_tensor, arguments)

    ForkingPickler.register(Storage, reduce)
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, reduce_tensor)
    Storage.share_memory_ = share_memory_  # type: ignore[method-assign]
    Storage.is_shared = is_shared  # type: ignore[method-assign, assignment]


_teach_pytorch()
