"""What a daemon says of its names and its memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tensord._dtypes import DType
from tensord._native import Connection


@dataclass(frozen=True)
class Entry:
    """What a name stands for. Only a tensor has a dtype and a shape.

    `device` is "cpu" or a GPU's UUID. If `lost`, its memory there went with an earlier daemon.
    """

    name: str
    kind: Literal["tensor", "bundle", "channel"]
    nbytes: int
    dtype: DType | None
    shape: tuple[int, ...] | None
    device: str = "cpu"
    lost: bool = False


@dataclass(frozen=True)
class GpuStatus:
    """A daemon's budget on one GPU."""

    uuid: str
    name: str
    limit_bytes: int
    used_bytes: int


@dataclass(frozen=True)
class Status:
    """A daemon's release, memory and counts.

    `used_bytes` is all that is named or mapped. Of that, `unnamed_bytes` has no name (including
    `deleted_bytes`), and `stranded_bytes` was left by deleted tensors beside living ones.
    `pooled_bytes` is apart from it, and is kept briefly for reuse. Those are all of host memory.
    `store_id` differs between daemons, and lasts until a purge.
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


def entries(connection: Connection, prefix: str) -> list[Entry]:
    return [
        Entry(name, kind, nbytes, DType(dtype), shape, device, lost)
        if kind == "tensor"
        else Entry(name, kind, nbytes, None, None, device, lost)
        for name, kind, nbytes, dtype, shape, device, lost in connection.list(prefix)
    ]


def status(connection: Connection) -> Status:
    fields = connection.status()
    return Status(*fields[:-1], tuple(GpuStatus(*gpu) for gpu in fields[-1]))
