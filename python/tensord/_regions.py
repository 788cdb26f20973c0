"""Copying torch tensors into a bundle so that they come back exactly as they lay in memory.

A *region* is a run of bytes that some of the tensors cover, and is one member of the bundle.
Tensors that overlap share one. So strides and aliases survive, and so does each address within its
cache line: BLAS libraries pick their kernels by those, and round differently with each.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensord._bundle import Bundle
from tensord._places import span_of

_LINE_BYTES = 64
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Cast(NamedTuple):
    """`source.to(dtype)`, of a contiguous source, put off until there is a place for it."""

    source: torch.Tensor
    dtype: torch.dtype


@dataclass
class _Region:
    source: Cast | int  # Or an address.
    size: int

    @property
    def padding(self) -> int:
        return 0 if isinstance(self.source, Cast) else self.source % _LINE_BYTES


class Packing:
    """Where each of some strided tensors in host memory goes. `places` is JSON, for unpack()."""

    def __init__(self, tensors: Mapping[str, torch.Tensor | Cast]) -> None:
        self._tensors = tensors  # They own the regions' memory.
        self._regions: dict[str, _Region] = {}  # Each by the key of its first tensor.
        self.places: dict[str, list[Any]] = {}
        plain = {}
        for key, value in tensors.items():
            if isinstance(value, Cast):
                self._regions[key] = _Region(value, value.source.numel() * value.dtype.itemsize)
                self._place(key, key, 0, value.source, value.dtype)
            else:
                plain[key] = value
        first, start, end = "", 0, 0
        for key, tensor in sorted(plain.items(), key=lambda item: item[1].data_ptr()):
            address, span = tensor.data_ptr(), span_of(tensor)
            if address >= end:
                first, start = key, address
            end = max(end, address + span.end - span.begin)
            self._regions[first] = _Region(start, end - start)
            self._place(key, first, address - start, tensor, tensor.dtype)

    def _place(
        self, key: str, region: str, byte_offset: int, like: torch.Tensor, dtype: torch.dtype
    ) -> None:
        padding, offset = self._regions[region].padding, byte_offset // dtype.itemsize
        self.places[key] = [region, padding, str(dtype), offset, like.shape, like.stride()]

    def layout(self) -> dict[str, tuple[int, str]]:
        return {key: (each.padding + each.size, "uint8") for key, each in self._regions.items()}

    def fill(self, staged: Bundle) -> None:
        """Writes every byte of a bundle with that layout.

        The work is done in other threads: once a thread has used PyTorch's pool, a child that it
        forks hangs in it.
        """
        targets = staged.torch()
        largest_first = sorted(self._regions, key=lambda key: -self._regions[key].size)
        pool = ThreadPoolExecutor(min(4, torch.get_num_threads()))
        try:
            list(pool.map(lambda key: _fill(targets[key], self._regions[key]), largest_first))
        finally:
            pool.shutdown(cancel_futures=True)


def _fill(target: torch.Tensor, region: _Region) -> None:
    if region.size == 0:
        return
    if isinstance(region.source, Cast):
        source, dtype = region.source
        target.view(dtype).copy_(source.detach().view(-1))
    else:
        ctypes.memset(target.data_ptr(), 0, region.padding)
        ctypes.memmove(target.data_ptr() + region.padding, region.source, region.size)


def unpack(bundle: Bundle, places: Mapping[str, list[Any]]) -> dict[str, torch.Tensor]:
    """The tensors, as copy-on-write views. PyTorch checks that each lies within its member."""
    members = bundle.torch()
    storages: dict[str, torch.UntypedStorage] = {}
    tensors = {}
    for key, (region, padding, dtype, *layout) in places.items():
        if region not in storages:
            storages[region] = members[region].untyped_storage()[padding:]
        empty = torch.empty(0, dtype=_DTYPES[dtype], device="cpu")
        tensors[key] = empty.set_(storages[region], *layout)
    return tensors
