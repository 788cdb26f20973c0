"""The layout of some tensors in their storages: what a copy needs besides the bytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensord._native import Connection, Staging, Tensor


class Manifest(NamedTuple):
    """A member is (key, storage, (dtype, shape, strides, offset)). Sizes are in bytes."""

    sizes: list[int]
    members: list[tuple[str, int, Any]]
    metadata: dict[str, str]

    def stage(self, connection: Connection, name: str, device: str) -> tuple[Staging, list[Tensor]]:
        """A bundle like this, and its storages to fill."""
        staging = connection.stage_placed(name, self.sizes, self.members, self.metadata, device)
        tensors = staging.members.tensors()
        return staging, list({i: tensors[key]._storage() for key, i, _ in self.members}.values())


def take_apart(
    tensors: Mapping[str, Tensor], metadata: dict[str, str]
) -> tuple[Manifest, list[Tensor]]:
    """The manifest, and each storage once, as bytes."""
    storages: list[Tensor] = []
    members = []
    indices: dict[tuple[int, int], int] = {}
    for key, tensor in tensors.items():
        storage = tensor._storage()
        index = indices.setdefault((storage.data_ptr(), storage.numel()), len(indices))
        if index == len(storages):
            storages.append(storage)
        placement = str(tensor.dtype), tensor.shape, tensor.stride(), tensor.storage_offset()
        members.append((key, index, placement))
    return Manifest([storage.numel() for storage in storages], members, metadata), storages
