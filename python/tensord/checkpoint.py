"""A StorageWriter and a StorageReader for torch.distributed.checkpoint.

A step is one version of one bundle, which has every tensor whole. The coordinator stages it, each
rank copies its shards into it, and the coordinator commits it once all have reported. So a step is
atomic in memory and on disk for the same reasons as any bundle, and a save that dies leaves nothing
but mappings, which end with their processes.
"""

from __future__ import annotations

from tensord import _imports

_imports.require_torch("tensord.checkpoint")

# ruff: noqa: E402
import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import math
import os
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tensord import _checkpoint_index, _native
from tensord._bundle import Bundle, StagedBundle
from tensord._checkpoint_index import Index
from tensord._dtypes import name_of
from tensord._errors import (
    Conflict,
    Error,
    InvalidArgument,
    NotFound,
    Unavailable,
    Unsupported,
    WrongType,
    context,
)
from tensord._store import Store, connect

__all__ = ["StorageReader", "StorageWriter"]

_T = TypeVar("_T")
_Method = TypeVar("_Method", bound=Callable[..., Any])
_CLAIM_SECONDS = 600  # How long a step is kept for a loading rank that has died.


class _Call(threading.local):
    """What the coordinator's save, or any rank's load, holds between two of PyTorch's calls."""

    staged: StagedBundle | None = None
    step: Index | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Call, ()  # async_save may send the writer to another process.


class _Storage:
    """What the writer and the reader have in common."""

    def __init__(self, name: str, store: Store | None) -> None:
        if not isinstance(name, str):
            raise WrongType(f"the name must be a string, not {type(name).__name__}")
        if not isinstance(store, Store | None):
            raise WrongType(f"store must be a Store or None, not {type(store).__name__}")
        self._name = name
        self._store = store or connect()
        self._call = _Call()

    @property
    def checkpoint_id(self) -> str:
        """The bundle's name."""
        return self._name

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A `checkpoint_id` is the name from now on."""
        if checkpoint_id is not None:
            self._name = os.fspath(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Never, since a name does not show that it is meant for a store rather than a folder."""
        return False

    def _check_name(self, other: str) -> None:
        if other != self._name:
            raise InvalidArgument(f"another rank has the name {other!r}; give all the same one")

    def _claim(self, reference: bytes) -> Bundle:
        return Bundle(self._store._connection.claim_bundle(reference))


def _part_of(operation: str) -> Callable[[_Method], _Method]:
    """Names the operation in a method's errors, and keeps their tracebacks from holding a step.

    PyTorch puts every error into a reference cycle, so that could last until a full collection.
    """

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(self: _Storage, *args: Any, **kwargs: Any) -> Any:
            with context(f"{operation} {self.checkpoint_id!r}"):
                try:
                    return method(self, *args, **kwargs)
                except BaseException as error:
                    traceback.clear_frames(error.__traceback__)
                    raise

        return cast(_Method, call)

    return decorate


class _Destination(NamedTuple):
    """What the coordinator of a save tells each rank.

    `mark` is random, and stands in the place of the index until the step is committed.
    """

    name: str
    store_id: int
    reference: bytes
    mark: bytes


class StorageWriter(_Storage, storage.StorageWriter):
    """Saves each step as the next version of the bundle `name`, which all ranks fill together.

    They must use one daemon, and `store=None` means connect(). `keep` and `persist` are as for
    Store.publish(), and the store's versions(), rollback(), flush() and delete() work on steps.
    """

    def __init__(
        self, name: str, store: Store | None = None, keep: int = 2, persist: bool = False
    ) -> None:
        super().__init__(name, store)
        if type(keep) is not int or keep < 1:
            raise InvalidArgument(f"keep is {keep!r} but must be a number of steps, from 1 on")
        self._keep = keep
        self._persist = bool(persist)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._call.staged = None  # Nothing tells the coordinator that another rank's write failed.
        if not kwargs.get("use_collectives", True):
            raise Unsupported(
                f"save {self._name!r}: with use_collectives=False, no rank would know when a step "
                "is complete; leave it out"
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    @_part_of("save")
    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        plans = _in_full(plans)
        staged = self._stage([item for plan in plans for item in plan.items])
        # It needs no lifetime: a reference can be claimed for as long as anyone maps the memory.
        reference = _native.make_reference(staged._members, 0, 0, False)
        mark = os.urandom(16)
        staged[_checkpoint_index.KEY].numpy().data[: len(mark)] = mark
        destination = _Destination(staged.name, self._store.status().store_id, reference, mark)
        self._call.staged = staged
        return [dataclasses.replace(plan, storage_data=destination) for plan in plans]

    @_part_of("save")
    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        staged, self._call.staged = self._call.staged, None  # A failure here lets go of it.
        destination = _storage_data(plan, _Destination)
        self._check_name(destination.name)
        if destination.store_id != self._store.status().store_id:
            raise Unsupported(
                "this rank and the coordinator use different daemons, but a step is in one "
                "machine's memory; save a job of several machines with FileSystemWriter"
            )
        try:
            step = self._claim(destination.reference) if staged is None else staged
        except NotFound:
            raise Unavailable("the coordinator has died, or given up with its own error") from None
        if step[_checkpoint_index.KEY].numpy().data[: len(destination.mark)] != destination.mark:
            raise Unsupported(
                "the planner has reused an earlier save's storage_data; it must pass on the new one"
            )
        results = []
        for item in plan.items:  # A traceback would keep a comprehension's closure, and the step.
            results.append(_write(item, planner, step))
        self._call.staged = staged
        return _completed(results)

    @_part_of("save")
    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        staged, self._call.staged = self._call.staged, None
        if staged is None:
            raise InvalidArgument("finish() needs a save that this thread has planned")
        written = [result for of_rank in results for result in of_rank]
        _check_complete(metadata, written)
        values = {r.index.fqn: r.storage_data for r in written if type(r.storage_data) is bytes}
        index = _checkpoint_index.encode(metadata, values)
        room = staged[_checkpoint_index.KEY].numpy()
        if len(index) <= len(room):
            room[: len(index)], room[len(index) :] = index, 0
            staged.commit()
        else:
            members = {**staged, _checkpoint_index.KEY: index}
            self._store.publish(staged.name, members, keep=self._keep, persist=self._persist)

    def _stage(self, items: Sequence[WriteItem]) -> StagedBundle:
        layout = _layout_of(items)
        planned = sum(math.prod(item.tensor_data.chunk.sizes) for item in items if item.tensor_data)
        # Clearing takes longer than the copy, so it is only for a step that has gaps.
        has_gaps = planned != sum(size.numel() for size, _ in layout.values())
        layout[_checkpoint_index.KEY] = torch.Size([self._room_for_index(items)]), "uint8"
        return self._store._stage_on_host(
            self._name, layout, {}, keep=self._keep, persist=self._persist, is_cleared=has_gaps
        )

    def _room_for_index(self, items: Sequence[WriteItem]) -> int:
        """A guess: a byte item has no size until its rank writes it. finish() copes with more."""
        last = 0
        if not any(e.name == self._name and e.only_on_disk for e in self._store.list(self._name)):
            with contextlib.suppress(Error):  # The name may be free, or its memory damaged.
                last = _checkpoint_index.used_bytes(self._store.bundle(self._name))
        usual = sum(512 if item.tensor_data else 2048 for item in items)
        return max(usual, last + last // 8) + (64 << 10)


def _in_full(plans: list[SavePlan]) -> list[SavePlan]:
    """A planner with a cache leaves out the plans that have not changed.

    Those ranks would use their last plan again, and with it the last step as their destination.
    """
    if all(getattr(plan, "usable", True) for plan in plans):
        return plans
    cached = [*getattr(SavePlanner, "_cached_global_plan", {}).values()]
    if len(cached) != 1:
        raise Unsupported("only one class of planner may cache plans; turn enable_plan_caching off")
    return [plan if plan.usable else old for plan, old in zip(plans, cached[0], strict=True)]


def _layout_of(items: Sequence[WriteItem]) -> dict[str, tuple[torch.Size, str]]:
    layout: dict[str, tuple[torch.Size, str]] = {}
    for item in items:
        key, tensor = item.index.fqn, item.tensor_data
        if key == _checkpoint_index.KEY:
            raise InvalidArgument(f"the key {key!r} is reserved; use another")
        if tensor is not None:
            with context(repr(key)):
                spec = torch.Size(tensor.size), name_of(tensor.properties.dtype)
                if layout.setdefault(key, spec) != spec:
                    raise InvalidArgument(f"one rank has it as {layout[key]}, another as {spec}")
    return layout


def _write(item: WriteItem, planner: SavePlanner, step: Bundle) -> WriteResult:
    """Its `storage_data` is a byte item itself, or the chunk that has been filled."""
    data = planner.resolve_data(item)
    if isinstance(data, io.BytesIO):
        value = data.getvalue()
        return WriteResult(item.index, len(value), value)
    if item.tensor_data is None:
        raise InvalidArgument(
            f"the planner gave a tensor for {item.index.fqn!r}, but planned bytes"
        )
    chunk = item.tensor_data.chunk
    if math.prod(chunk.sizes) > 0 or data.numel() > 0:  # An empty shard may have any shape.
        target = _box(step[item.index.fqn].torch(), chunk.offsets, chunk.sizes)
        if (data.dtype, data.shape) != (target.dtype, target.shape):
            raise InvalidArgument(
                f"the planner gave {data.dtype} {list(data.shape)} for {item.index.fqn!r}, but "
                f"planned {target.dtype} {list(target.shape)}"
            )
        target.copy_(data.detach())
    return WriteResult(item.index, data.numel() * data.element_size(), chunk)


def _check_complete(metadata: Metadata, results: Sequence[WriteResult]) -> None:
    """A chunk that a planner has listed, but given to no rank, would load as garbage."""
    written: dict[str, set[tuple[int, ...] | None]] = defaultdict(set)
    for result in results:
        is_chunk = isinstance(result.storage_data, ChunkStorageMetadata)
        written[result.index.fqn].add(_bounds(result.storage_data) if is_chunk else None)
    for key, entry in metadata.state_dict_metadata.items():
        parts = map(_bounds, entry.chunks) if isinstance(entry, TensorStorageMetadata) else [None]
        if not written[key].issuperset(parts):
            raise InvalidArgument(f"the planner lists a part of {key!r} that no rank has written")


def _bounds(chunk: ChunkStorageMetadata) -> tuple[int, ...]:
    return *chunk.offsets, *chunk.sizes


class _Found(NamedTuple):
    """What each rank of a load tells the coordinator of the step that it has opened."""

    name: str
    store_id: int
    step_id: str
    layout_digest: bytes


class _Source(NamedTuple):
    """The answer: a reference to the coordinator's step, or None if the rank has that already."""

    reference: bytes | None


class StorageReader(_Storage, storage.StorageReader):
    """Loads the newest step that StorageWriter has completed under `name`, in any sharding.

    All ranks of a load get the same step, whatever is saved or deleted meanwhile. `store=None`
    means connect().
    """

    def __init__(self, name: str, store: Store | None = None) -> None:
        super().__init__(name, store)

    # Given a parameter called kwargs, a rank that failed here would retry without the others.
    @_part_of("load")
    def read_metadata(self, *args: Any, **options: Any) -> Metadata:
        self._call.step = None
        self._call.step = step = Index(self._store.bundle(self._name))
        return step.metadata()

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._found())

    @_part_of("load")
    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        ours = self._found()
        return [dataclasses.replace(p, storage_data=self._source_for(p, ours)) for p in plans]

    @_part_of("load")
    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        step, self._call.step = self._step(), None
        if reference := _storage_data(plan, _Source).reference:
            step = Index(self._claim(reference))
        tensors = step.bundle.torch()
        for item in plan.items:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, io.BytesIO(step.values[item.storage_index.fqn].data))
            else:
                _read(item, planner, tensors[item.storage_index.fqn])
        return _completed(None)

    def _step(self) -> Index:
        if self._call.step is None:
            raise InvalidArgument("a load begins with read_metadata(), on the same thread")
        return self._call.step

    def _found(self) -> _Found:
        step = self._step()
        digest = hashlib.sha256(json.dumps(step.layout).encode()).digest()
        return _Found(self._name, self._store.status().store_id, step.step_id, digest)

    def _source_for(self, plan: LoadPlan, ours: _Found) -> _Source:
        """A save may have ended after one rank opened the name, and before another did."""
        theirs = _storage_data(plan, _Found)
        self._check_name(theirs.name)
        if theirs.step_id == ours.step_id:
            return _Source(None)
        if theirs.store_id != ours.store_id:
            raise Conflict(
                "the ranks use different daemons, which have different steps; copy one to all with "
                "tensord.distributed.broadcast"
            )
        if theirs.layout_digest != ours.layout_digest:
            raise Conflict(
                "the ranks have planned for steps with different keys or shards, of which one was "
                "saved just now; load again"
            )
        members = self._step().bundle._members
        return _Source(_native.make_reference(members, _CLAIM_SECONDS, 0, False))


def _read(item: ReadItem, planner: LoadPlanner, whole: torch.Tensor) -> None:
    chunk_offsets = item.storage_index.offset or [0] * whole.dim()
    offsets = [a + b for a, b in zip(chunk_offsets, item.storage_offsets, strict=True)]
    source = _box(whole, offsets, item.lengths)
    target = planner.resolve_tensor(item).detach()
    if target.shape != source.shape:
        raise InvalidArgument(
            f"the planner gave the shape {list(target.shape)} for {item.dest_index.fqn!r}, but "
            f"planned {list(source.shape)}"
        )
    target.copy_(source)
    planner.commit_tensor(item, target)


def _box(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


def _storage_data(plan: SavePlan | LoadPlan, kind: type[_T]) -> _T:
    if not isinstance(plan.storage_data, kind):
        raise Unsupported("the planner has dropped a plan's storage_data; it must pass that on")
    return plan.storage_data


def _completed(result: _T) -> Future[_T]:
    future: Future[_T] = Future()
    future.set_result(result)
    return future
