"""What a daemon says of its names, its locks and its memory."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Literal

from tensord._dtypes import DType
from tensord._native import Connection


@dataclass(frozen=True)
class Entry:
    """What a name stands for. Only a tensor has a dtype and a shape.

    `device` is "cpu" or a GPU's UUID. If `lost`, its memory there went with an earlier daemon.
    If it is `atomic`, `undo_bytes` is the most that one write may change.
    `keep`, `persist` and `evictable` are as publish() set them. `disk_version` is the one that a
    reboot would leave, or 0. What is `only_on_disk` takes no memory until it is opened.
    A table has a `row_count`, and its `nbytes` is all the memory that it takes.
    If only a newer library knows its kind, that is "unknown"; if its dtype, that is None.
    """

    name: str
    kind: Literal["tensor", "bundle", "channel", "table", "unknown"]
    nbytes: int
    dtype: DType | None
    shape: tuple[int, ...] | None
    device: str = "cpu"
    lost: bool = False
    atomic: bool = False
    undo_bytes: int = 0
    keep: int = 1
    persist: bool = False
    evictable: bool = False
    disk_version: int = 0
    only_on_disk: bool = False
    row_count: int | None = None


@dataclass(frozen=True)
class GpuStatus:
    """A daemon's budget on one GPU."""

    uuid: str
    name: str
    limit_bytes: int
    used_bytes: int


@dataclass(frozen=True)
class HeldLock:
    """One holder's lock on a tensor, or on `storage_count` of a bundle's, of which `key` is one.

    `holder` is for people, such as: pid 4711 ("trainer"). `held_for` is in whole seconds.
    """

    name: str
    key: str
    storage_count: int
    write: bool
    holder: str
    held_for: int


@dataclass(frozen=True)
class LockReport:
    """The locks that are held, and each NAME or NAME:KEY that is torn, in the order of the names.

    Each ends after 1,000 items, and the report is then `truncated`.
    """

    held: tuple[HeldLock, ...]
    torn: tuple[str, ...]
    truncated: bool


@dataclass(frozen=True)
class Holder:
    """What one process maps, or what its unclaimed references keep.

    `reference_count` is 0 for mappings. `name` is empty if there is none, and `pid` is 0 if it is
    unknown. "slabs" are held whole, where it is not known which of their small tensors are wanted.
    The mappings of a process that `has_gone` are a forked child's.
    """

    name: str
    state: Literal["named", "deleted", "unnamed", "slabs"]
    nbytes: int
    reference_count: int
    pid: int
    process: str
    has_gone: bool


@dataclass(frozen=True)
class Status:
    """A daemon's release, memory and counts.

    `used_bytes` is all that is named or mapped. Of that, `unnamed_bytes` has no name (including
    `deleted_bytes`, and the `pinned_bytes` that references keep), and `stranded_bytes` was left by
    small tensors beside living ones. `holders` are the ten largest holders of what has no name.
    Apart from it are `pooled_bytes`, kept for reuse, and `description_bytes`: names, keys,
    shapes and metadata, which also count against the limit. Those are all of host memory.
    `earlier_bytes` is the part of `used_bytes` that earlier versions take. `store_id` differs
    between daemons, and lasts until a purge.

    Five change by themselves, so == ignores them: the daemon's resident memory, its catalog's size,
    what is free in /dev/shm or taken by others, and the size of the files in its `data_dir`.
    """

    version: str
    pid: int
    limit_bytes: int
    used_bytes: int
    unnamed_bytes: int
    stranded_bytes: int
    pooled_bytes: int
    tensor_count: int
    bundle_count: int
    channel_count: int
    segment_count: int
    deleted_bytes: int
    store_id: int
    gpus: tuple[GpuStatus, ...]
    holders: tuple[Holder, ...] = ()
    pinned_bytes: int = 0
    description_bytes: int = 0
    daemon_bytes: int = field(default=0, compare=False)
    catalog_bytes: int = field(default=0, compare=False)
    shm_free_bytes: int = field(default=0, compare=False)
    shm_others_bytes: int = field(default=0, compare=False)
    disk_bytes: int = field(default=0, compare=False)
    earlier_bytes: int = 0
    data_dir: str | None = None
    table_count: int = 0


def entries(connection: Connection, prefix: str, limit: int = 0) -> list[Entry]:
    """All of them, or just the first `limit`."""
    found = []
    for row in connection.list(prefix, limit):
        name, kind, nbytes, dtype, shape = row[:5]
        known = DType(dtype) if kind == "tensor" and dtype else None
        rest = row[5:]
        found.append(Entry(name, kind, nbytes, known, shape if kind == "tensor" else None, *rest))
    return found


def status(connection: Connection) -> Status:
    fields = connection.status()
    gpus = tuple(GpuStatus(*gpu) for gpu in fields[13])
    largest = tuple(Holder(*row) for row in fields[14])
    folder = os.fsdecode(fields[23]) or None
    return Status(*fields[:13], gpus, largest, *fields[15:23], folder, fields[24])


def locks(connection: Connection, prefix: str) -> LockReport:
    held, torn, truncated = connection.locks(prefix)
    return LockReport(tuple(HeldLock(*row) for row in held), tuple(torn), truncated)


def holders(connection: Connection) -> list[Holder]:
    return [Holder(*row) for row in connection.holders()]
