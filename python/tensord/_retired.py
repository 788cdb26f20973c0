"""Freeing objects that other threads may still use, once they have finished, cycles and all.

Left to Python, an object is freed by the thread that drops it last, and one with a cycle only by a
full collection, which is rare, stops every thread for as long as it takes to visit the whole heap,
and never sees what gc.freeze() has frozen. So this finds the parts that nothing else refers to,
moves them to the collector's youngest generation, and collects that. The search is only a hint:
the collector decides what is garbage, so a race with another thread can free nothing in use.
"""

from __future__ import annotations

import ctypes
import gc
import math
import sys
import time
from collections import Counter
from collections.abc import Container, Iterable
from itertools import chain, filterfalse
from types import ModuleType
from typing import Any

# Seconds after which what is still held may be held by garbage, such as a request's traceback.
_FULL_COLLECTION_DELAY = 30.0

# The interpreter shares these, so they would seem to be in use for ever.
_ATOMS = (type(None), bool, int, float, str, bytes)

_Function = ctypes.PYFUNCTYPE(None, ctypes.py_object)  # It keeps the GIL.
_untrack = _Function(("PyObject_GC_UnTrack", ctypes.pythonapi))
_track = _Function(("PyObject_GC_Track", ctypes.pythonapi))

Graph = dict[int, Any]  # Objects by id.


class Retired:
    """Keeps each object, or those parts of it that are in use, until a sweep finds them unused.

    It is for one thread at a time.
    """

    def __init__(self) -> None:
        self._held: Graph = {}
        self._counts: list[int] = []  # Their reference counts when they were last found in use.
        self._added_at = 0.0
        self._is_in_doubt = False  # Whether garbage may have escaped to the oldest generation.
        self._full_collection_at = math.inf

    def add(self, retired: object) -> None:
        if type(retired) in _ATOMS:
            return
        self._held[id(retired)] = retired
        self._counts = []
        self._added_at = time.monotonic()
        self._schedule_full_collection()

    def seconds_to_next_sweep(self) -> float:
        """Most requests are short, and one that has taken long will probably take longer."""
        return max(0.02, (time.monotonic() - self._added_at) / 4) if self._held else math.inf

    def sweep(self, owner: object) -> None:
        """Frees what is unused. What `owner` also leads to is not retired, and is left alone."""
        if _reference_counts(self._held) != self._counts:
            self._free_unused(owner)
        if time.monotonic() >= self._full_collection_at:
            self._full_collection_at, self._is_in_doubt = math.inf, False
            gc.collect()
            self._free_unused(owner)

    def _free_unused(self, owner: object) -> None:
        kept = _walk([owner], ())[0].keys()
        graph, inner_references = _walk(self._held.values(), kept)
        self._held = {}
        counts = zip(graph, _reference_counts(graph), strict=True)
        held = {key: count for key, count in counts if count > inner_references[key]}
        self._held, self._counts = {key: graph[key] for key in held}, list(held.values())
        in_use = _walk(self._held.values(), kept)[0]
        middle, full = _older_collections()
        _make_young([graph[key] for key in graph.keys() - in_use.keys()])
        del graph, in_use
        gc.collect(1)  # An automatic collection may have moved them on by one generation.
        if _older_collections() != (middle + 1, full):  # One has moved them further, or barred it.
            self._is_in_doubt = True
            self._schedule_full_collection()
        elif not (self._held or self._is_in_doubt):
            self._full_collection_at = math.inf

    def _schedule_full_collection(self) -> None:
        due = time.monotonic() + _FULL_COLLECTION_DELAY
        self._full_collection_at = min(self._full_collection_at, due)


def _older_collections() -> tuple[int, int]:
    _, middle, oldest = gc.get_stats()
    return middle["collections"], oldest["collections"]


def _walk(roots: Iterable[object], excluded: Container[int]) -> tuple[Graph, Counter[int]]:
    """The roots and the containers that they lead to, and how often those refer to each."""
    graph: Graph = {}
    references: Counter[int] = Counter()
    found = list(roots)
    while found:
        new = {
            key: part
            for key, part in zip(map(id, found), found, strict=True)
            if key not in graph and key not in excluded and not _is_boundary(part)
        }
        graph |= new
        found = list(filter(gc.is_tracked, gc.get_referents(*new.values())))
        references.update(map(id, found))
    return graph, references


def _is_boundary(part: Any) -> bool:
    """Modules, their globals and their classes lead to the whole heap."""
    kind = type(part)
    if kind is dict:
        return "__spec__" in part
    if issubclass(kind, type):  # PyTorch's parametrizations make a class for one module.
        module = sys.modules.get(getattr(part, "__module__", ""))
        return getattr(module, "__dict__", {}).get(part.__name__) is part
    return kind is Retired or issubclass(kind, ModuleType)


def _reference_counts(graph: Graph) -> list[int]:
    """All at one moment, and without the graph's own reference or this function's."""
    return [count - 2 for count in list(map(sys.getrefcount, graph.values()))]


def _make_young(parts: list[object]) -> None:
    """The collector takes what it starts to track for new.

    Tracking an object twice is fatal, and a dict tracks itself when it is changed. So no bytecode
    runs between the two steps, which would let another thread in.
    """
    tracked = list(filter(gc.is_tracked, parts))
    any(chain(map(_untrack, tracked), map(_track, filterfalse(gc.is_tracked, tracked))))
