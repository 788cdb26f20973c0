"""Stores: connections to a daemon, and the names in it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from tensord import _native
from tensord._arrays import describe
from tensord._dtypes import DType, name_of
from tensord._errors import WrongType
from tensord._native import Tensor
from tensord._views import handle

if TYPE_CHECKING:
    import torch

    from tensord._dtypes import DTypeLike


@dataclass(frozen=True)
class Entry:
    """What a name stands for. A bundle has no dtype or shape."""

    name: str
    kind: Literal["tensor", "bundle"]
    nbytes: int
    dtype: DType | None
    shape: tuple[int, ...] | None


@dataclass(frozen=True)
class Status:
    """A daemon's release, memory and counts.

    `used_bytes` is all that is named or mapped. Of that, `unnamed_bytes` has no name, and
    `stranded_bytes` was left by deleted tensors beside living ones. `pooled_bytes` is apart from
    it, and is kept briefly for reuse.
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
    segment_count: int


def device_name(device: object) -> str:
    """A device given as its name or as a torch.device. None is the CPU."""
    if device is None:
        return "cpu"
    if isinstance(device, str) or type(device).__name__ == "device":
        return str(device)
    raise WrongType(f"a device must be a str or a torch.device, not {type(device).__name__}")


class Store:
    """A connection to a daemon, from connect() or temporary().

    It is thread-safe, works after a fork, and pickles as its socket's path. If the daemon restarts,
    calls wait for it and are applied once.
    """

    def __init__(self, connection: _native.Connection) -> None:
        if not isinstance(connection, _native.Connection):
            raise WrongType("get a Store from tensord.connect() or tensord.temporary()")
        self._connection = connection

    @property
    def socket(self) -> str:
        """The path by which other processes connect."""
        return os.fsdecode(self._connection.socket)

    def create(
        self,
        name: str | None,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        device: str | torch.device = "cpu",
        fill: complex = 0,
        exist_ok: bool = False,
    ) -> Tensor:
        """A new tensor. With a name it lives until it is deleted; without, while anyone holds it.

        With `exist_ok`, a tensor of that name, shape and dtype is opened and left as it is.
        """
        return self._connection.create(
            name, shape, name_of(dtype), device_name(device), fill, exist_ok
        )

    def put(self, name: str | None, array: object, overwrite: bool = False) -> Tensor:
        """A contiguous copy of an array, a tensor or a list. The name appears once all of it is in.

        `overwrite` rebinds a name that is taken. Holders of the old tensor keep it.
        """
        return self._connection.put(name, describe(array, None), "cpu", None, None, overwrite)

    def tensor(
        self, x: object, dtype: DTypeLike | None = None, device: str | torch.device | None = None
    ) -> Tensor:
        """An unnamed copy of `x`, converted if a dtype is given."""
        wanted = None if dtype is None else name_of(dtype)
        return self._connection.put(
            None, describe(x, wanted), device_name(device), wanted, None, False
        )

    def as_tensor(
        self, x: object, dtype: DTypeLike | None = None, device: str | torch.device | None = None
    ) -> Tensor:
        """The Tensor behind `x` if it is in this store and matches. Otherwise as tensor()."""
        ours = handle(x)
        if ours is None or not self._holds(ours):
            return self.tensor(x, dtype, device)
        return ours.to(device=device, dtype=dtype)

    def open(self, name: str, readonly: bool = False, timeout: float | None = 0) -> Tensor:
        """Attaches to NAME, or to NAME:KEY in a bundle. A timeout waits for the name to appear."""
        return self._connection.open(name, readonly, timeout)

    def delete(self, name: str) -> None:
        """Removes a name. Its holders keep the memory until the last of them has gone."""
        self._connection.delete(name)

    def list(self, prefix: str = "") -> Sequence[Entry]:
        """The names that start with the prefix, in order."""
        return [
            Entry(name, "tensor", nbytes, DType(dtype), shape)
            if is_tensor
            else Entry(name, "bundle", nbytes, None, None)
            for name, is_tensor, nbytes, dtype, shape in self._connection.list(prefix)
        ]

    def status(self) -> Status:
        """The daemon's memory and counts."""
        return Status(*self._connection.status())

    def shutdown(self, purge: bool = False) -> None:
        """Stops the daemon. Without `purge`, the next on this socket serves the tensors again."""
        self._connection.shutdown(purge)

    def close(self) -> None:
        """Stops and purges a temporary store that this process made. Otherwise does nothing."""
        self._connection.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return connect, (self.socket,)

    def __repr__(self) -> str:
        return f"tensord.Store({self.socket!r})"

    def _holds(self, tensor: Tensor) -> bool:
        ours, theirs = self._connection.socket, tensor._connection.socket
        if ours == theirs:
            return True
        with contextlib.suppress(OSError):
            return os.path.samefile(ours, theirs)
        return False


def connect(socket: str | os.PathLike[str] | None = None, *, timeout: float | None = 10) -> Store:
    """Connects to `socket`, else $TENSORD_SOCKET, else the system's daemon, else this user's own.

    Only that last one is started if it is not running. `timeout` is how long later calls wait for a
    daemon that is restarting or does not answer.
    """
    if not isinstance(socket, str | bytes | os.PathLike | None):
        raise WrongType(f"the socket must be a path, not {type(socket).__name__}")
    return Store(_native.connect(os.fsencode(socket or ""), timeout))


def temporary(memory_limit: int | str | None = None) -> Store:
    """Starts a private daemon, with a limit in bytes or such as "1GiB". Use it in a `with` block.

    It is purged on leaving the block, when its last tensor or handle goes, or when this process
    ends, however it ends. Tensors that are still held stay valid.
    """
    return Store(_native.temporary("" if memory_limit is None else str(memory_limit)))
