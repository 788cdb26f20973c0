"""Tensors in shared memory that survive kill -9.

    store = tensord.connect()
    weights = store.create("weights", (1024, 1024))
    weights.add_(1)                  # each op takes the tensor's lock
    with weights.write():
        weights.numpy()[0] = 42      # no copy

Importing this package imports neither PyTorch nor gRPC.
"""

import importlib
from typing import TYPE_CHECKING

# Importing _locks, _slots and _tensor completes _native.
from tensord import _imports, _locks, _native, _pickling, _slots, _tensor, distributed  # noqa: F401
from tensord._bundle import Bundle, StagedBundle
from tensord._channel import Channel, ChannelStatus, Subscription
from tensord._cuda import stream
from tensord._dtypes import DType
from tensord._errors import (
    AlreadyExists,
    Closed,
    Conflict,
    Error,
    InvalidArgument,
    NotFound,
    OutOfMemory,
    PermissionDenied,
    Timeout,
    Torn,
    Unavailable,
    Unsupported,
)
from tensord._feeds import Event, Follower, Watch
from tensord._latest import Latest
from tensord._native import (
    Message,
    Slot,
    Tensor,
    cat,
    get_num_threads,
    lock,
    set_nested_lock_timeout,
    set_num_threads,
)
from tensord._pickling import set_pickle_lifetime
from tensord._pretrained import from_pretrained
from tensord._reports import Entry, GpuStatus, HeldLock, Holder, LockReport, Status
from tensord._sharing import share_memory_
from tensord._store import Store, connect, temporary
from tensord._table import Table
from tensord._views import handle

__version__: str = _native.version

_pickling.teach_multiprocessing()

__all__ = [
    "AlreadyExists",
    "Bundle",
    "Channel",
    "ChannelStatus",
    "Closed",
    "Conflict",
    "DType",
    "Entry",
    "Error",
    "Event",
    "Follower",
    "GpuStatus",
    "HeldLock",
    "Holder",
    "InvalidArgument",
    "Latest",
    "LockReport",
    "Message",
    "NotFound",
    "OutOfMemory",
    "PermissionDenied",
    "Slot",
    "StagedBundle",
    "Status",
    "Store",
    "Subscription",
    "Table",
    "Tensor",
    "Timeout",
    "Torn",
    "Unavailable",
    "Unsupported",
    "Watch",
    "cat",
    "connect",
    "distributed",
    "from_pretrained",
    "get_num_threads",
    "handle",
    "lock",
    "set_nested_lock_timeout",
    "set_num_threads",
    "set_pickle_lifetime",
    "share_memory_",
    "stream",
    "temporary",
]


def _import_on_first_use(name: str) -> object:
    """For `tensord.data`, which imports PyTorch."""
    if name != "data":
        raise AttributeError(f"module 'tensord' has no attribute {name!r}")
    _imports.require_torch("tensord.data")
    with _imports.lock:
        return importlib.import_module("tensord.data")


if not TYPE_CHECKING:  # A type checker would then accept any name.
    __getattr__ = _import_on_first_use

# Tracebacks and pickles then use the public names.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
del _name
