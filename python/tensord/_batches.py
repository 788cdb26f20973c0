"""How a worker of tensord.data.DataLoader builds its batches, and sends them.

PyTorch gives each tensor of each batch a new shared-memory file, whose descriptor the main process
fetches from the worker. That is slow for a small tensor, and a large one pays for new pages on both
sides. Here a small storage goes inside the pickle. A large one is an unnamed tensor, whose memory
the daemon recycles when it sees that nobody maps it. All the rest is left to PyTorch.
"""

from __future__ import annotations

import ctypes
import warnings
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from tensord import _composites, _queues, _torch
from tensord._errors import Error, OutOfMemory
from tensord._store import Store

Storage = torch.UntypedStorage

# Bytes. Sending this much through the pipe takes about as long as the calls to the daemon.
_LARGEST_INLINE = 512 << 10
# The daemon recycles nothing smaller, and new pages would cost as much as PyTorch's way.
_LEAST_ALLOCATION = 2 << 20


def start_worker(store: Store, worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """What it changes is the whole process's, which is the loader's own."""
    builder = _Builder(store)
    ForkingPickler.register(Storage, builder.reduce)
    if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = builder.stack
    if worker_init_fn is not None:
        worker_init_fn(worker)


class _Builder:
    def __init__(self, store: Store) -> None:
        self._store: Store | None = store
        self._has_warned = False
        self._reduce_as_usual = ForkingPickler._extra_reducers[Storage]  # type: ignore[attr-defined]
        self._copied: weakref.WeakSet[Storage] = weakref.WeakSet()

    def stack(self, batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
        """default_collate's step for tensors."""
        first = batch[0]
        if type(first) is torch.Tensor and first.is_cpu and not _composites.is_composite(first):
            size = len(batch) * first.nbytes
            storage = _private(size) if size <= _LARGEST_INLINE else self._allocate(size)
            if storage is not None:
                out = first.new_empty(0).set_(storage).view(len(batch), *first.shape)
                return torch.stack(list(batch), out=out)
        stacked: torch.Tensor = collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
        return stacked

    def reduce(self, storage: Storage) -> Any:
        """Pickles. If it raised, the main process would wait for the batch for ever."""
        if storage.device.type != "cpu" or not _queues.is_for_a_data_loader():
            return self._reduce_as_usual(storage)
        if not (storage.is_shared() or _torch.is_ours(storage)):
            if storage.nbytes() <= _LARGEST_INLINE:
                return rebuild_inline, (ctypes.string_at(storage.data_ptr(), storage.nbytes()),)
            # One that comes again, as a dataset behind its slices does, is better moved once.
            copy = None if storage in self._copied else self._allocate(storage.nbytes())
            if copy is None:
                return self._reduce_as_usual(storage)
            self._copied.add(storage)
            storage = copy.copy_(storage)
        try:
            return self._reduce_as_usual(storage)
        except Error as error:
            self._do_without(error)
            return self._reduce_as_usual(_private(storage.nbytes()).copy_(storage))

    def _allocate(self, size: int) -> Storage | None:
        """Its bytes may be anything."""
        if self._store is None:
            return None
        try:
            memory = self._store._connection.allocate(max(size, _LEAST_ALLOCATION))
            return _torch.start_of(memory, size)
        except Error as error:
            self._do_without(error)
            return None

    def _do_without(self, error: Error) -> None:
        if not isinstance(error, OutOfMemory):  # Each further call might wait for the daemon.
            self._store = None
        if not self._has_warned:
            self._has_warned = True
            message = f"a batch goes PyTorch's slower way, outside the store: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _private(size: int) -> Storage:
    return torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()


def rebuild_inline(data: bytes) -> Storage:
    """Unpickles."""
    storage = _private(len(data))
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage
