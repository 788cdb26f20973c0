"""Finding what this process has written to a copy-on-write view."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from tensord._native import Export

Edit = tuple[int, bytes]  # An offset in the storage, and the bytes from there on.

_PAGE = os.sysconf("SC_PAGE_SIZE")
_PAGES_AT_A_TIME = 16384
# The bits of an entry in /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


def find(export: Export, start: int, size: int) -> Iterator[Edit]:
    """The parts of that range of bytes in which the mapping differs from the store."""
    if not export.is_private or size == 0:
        return
    ours = np.asarray(memoryview(export))
    stored = np.asarray(memoryview(export.storage._shared_export()))
    for low, high in _private_ranges(export.address + start, export.address + start + size):
        part = slice(low - export.address, high - export.address)
        if not np.array_equal(ours[part], stored[part]):
            yield part.start, ours[part].tobytes()


def apply(export: Export, edits: Iterable[Edit]) -> None:
    for start, data in edits:
        memoryview(export)[start : start + len(data)] = data


def _private_ranges(begin: int, end: int) -> Iterator[tuple[int, int]]:
    """The addresses in between whose pages the kernel has copied. It reads none of them."""
    end_page = -(-end // _PAGE)
    for page in range(begin // _PAGE, end_page, _PAGES_AT_A_TIME):
        private = _are_private(page, min(_PAGES_AT_A_TIME, end_page - page))
        edges = np.flatnonzero(np.diff(private, prepend=False, append=False))
        for first, last in edges.reshape(-1, 2).tolist():
            yield max((page + first) * _PAGE, begin), min((page + last) * _PAGE, end)


def _are_private(page: int, count: int) -> NDArray[np.bool_]:
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            entries = np.frombuffer(os.pread(table.fileno(), 8 * count, 8 * page), np.uint64, count)
    except (OSError, ValueError):  # A sandbox may hide it. Then any page may be.
        return np.ones(count, np.bool_)
    private: NDArray[np.bool_] = (entries & (_PRESENT | _SWAPPED) != 0) & (
        entries & _OF_A_FILE == 0
    )
    return private
