"""Pickling and copying by value.

The names and arguments of the load_ functions are in users' files, so they must stay.
"""

from __future__ import annotations

import copy
import math
from collections import OrderedDict
from typing import Any

import numpy as np

import tensord
from tensord import _columns, _imports, _native, _queues
from tensord._cuda import wait_for_torch
from tensord._manifest import take_apart
from tensord._native import Tensor


def _is_for_torch_save() -> bool:
    """Its files get torch tensors, since torch.load refuses other classes by default."""
    frame = _queues.caller()
    return frame is not None and frame.f_globals.get("__name__") == "torch.serialization"


def reduce_tensor(tensor: Tensor) -> Any:
    """Only its own elements, as they are at one moment."""
    if _is_for_torch_save():
        with tensor.read():
            snapshot: object = tensor.torch().clone()
            wait_for_torch(tensor.device)
        return snapshot.__reduce_ex__(2)
    return load_tensor, (str(tensor.dtype), tensor.shape, tensor._row_major_bytes())


def load_tensor(dtype: str, shape: tuple[int, ...], data: bytes) -> Tensor:
    strides = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
    return _native.private_tensor(data, (dtype, shape, strides, 0))


def reduce_bundle(bundle: tensord.Bundle) -> Any:
    """All of it at one moment, with its ties and metadata."""
    with bundle.read():
        if _is_for_torch_save():
            state = copy.deepcopy(bundle.torch())
            wait_for_torch(bundle._device)
            return OrderedDict, (), {"metadata": dict(bundle.metadata)}, None, iter(state.items())
        (_, members, metadata), storages = take_apart(bundle, bundle._members.metadata)
        data = [storage._row_major_bytes() for storage in storages]
    return load_bundle, (bundle.name, bundle.version, data, members, metadata)


def load_bundle(
    name: str,
    version: int,
    data: list[bytes],
    members: list[tuple[str, int, Any]],
    metadata: dict[str, str],
) -> tensord.Bundle:
    return tensord.Bundle(_native.private_bundle(name, version, data, members, metadata))


def reduce_table(table: tensord.Table) -> Any:
    """Its rows at one moment."""
    if _is_for_torch_save():
        with _imports.lock:
            from tensord import _collate
        columns = _collate.as_torch(table[:])
        return OrderedDict, (), None, None, iter(columns.items())
    buffers = [
        (values.tobytes(), None if offsets is None else offsets.tobytes())
        for values, offsets in table._handle.buffers()
    ]
    return load_table, (table.name or "", table._handle.fields(), table.capacity or 0, buffers)


def load_table(
    name: str,
    fields: list[tuple[Any, ...]],
    capacity: int,
    buffers: list[tuple[bytes, bytes | None]],
) -> tensord.Table:
    arrays = [
        (
            np.frombuffer(values, "uint8"),
            None if offsets is None else np.frombuffer(offsets, "int64"),
        )
        for values, offsets in buffers
    ]
    columns = _columns.from_buffers(fields, arrays)
    return tensord.Table(_native.private_table(name, fields, capacity, columns))


def clone_table(table: tensord.Table) -> tensord.Table:
    """An unnamed copy in the same store. What is in no store never changes, and needs none."""
    source = table._handle
    if not source.connection.socket:
        return table
    clone = source.connection.create_table(None, source.fields(), source.capacity)
    clone.append(_columns.from_buffers(source.fields(), source.buffers()), None)
    return tensord.Table(clone)


def clone_bundle(bundle: tensord.Bundle) -> tensord.Bundle:
    """A writable copy in the same store and on the same device, which no name stands for."""
    manifest, sources = take_apart(bundle, bundle._members.metadata)
    staging, storages = manifest.stage(bundle._members.connection, bundle.name, bundle._device)
    with bundle.read():
        for storage, source in zip(storages, sources, strict=True):
            storage.copy_(source)
    clone = tensord.Bundle(staging.members)
    clone._version = bundle.version
    return clone
