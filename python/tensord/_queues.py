"""Which queue of multiprocessing's a pickle is for, and when nobody can read it any longer.

A reducer is not told, so this looks at its callers. What it does not recognise has no route, and
its references are only kept for longer.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import select
import stat
import sys
import threading
import time
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from tensord import _imports, _native
from tensord._errors import Error

_PROBE_INTERVAL = 1  # Seconds.


class Route(NamedTuple):
    """As in tensord.v1.Sender."""

    carrier: int = 0
    ends_with_sender: bool = False


@dataclass
class _Pipe:
    """One that this process has sent references through."""

    handle: int  # With O_PATH, so that it counts as neither a reader nor a writer.
    carrier: int = field(default_factory=lambda: int.from_bytes(os.urandom(8), "little"))
    sockets: set[bytes] = field(default_factory=set)

    def has_readers(self) -> bool:
        """In any process. In doubt, yes."""
        try:
            writer = os.open(f"/proc/self/fd/{self.handle}", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return True
        try:
            poll = select.poll()
            poll.register(writer, select.POLLERR)
            return not poll.poll(0)
        finally:
            os.close(writer)


# By inode. Under _imports.lock, which also keeps a fork from inheriting a probe's descriptor.
_pipes: dict[int, _Pipe] = {}


def caller() -> FrameType | None:
    """The innermost frame outside this package."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tensord."):
        frame = frame.f_back
    return frame


def route(socket: bytes) -> Route:
    """For a reference that is being pickled now, to a tensor of that socket's store."""
    writer = _writer()
    if writer is None or not socket:  # What is in no store has no daemon to tell.
        return Route()
    if _leads_to_a_data_loader(writer):
        return Route(ends_with_sender=True)
    with contextlib.suppress(OSError, RuntimeError):  # Out of descriptors or threads.
        if stat.S_ISFIFO((status := os.fstat(writer.fileno())).st_mode):
            with _imports.lock:
                pipe = _pipes.get(status.st_ino) or _watch(status.st_ino, writer.fileno())
                pipe.sockets.add(socket)
            return Route(pipe.carrier)
    return Route()


def is_for_a_data_loader() -> bool:
    """Whether what is being pickled now is a batch."""
    writer = _writer()
    return writer is not None and _leads_to_a_data_loader(writer)


def _writer() -> Any:
    """The Connection that ForkingPickler.dumps is pickling for, or None."""
    dumps = caller()
    if dumps is None or dumps.f_globals.get("__name__") != "multiprocessing.reduction":
        return None
    sender = dumps.f_back
    match sender and (sender.f_globals.get("__name__"), sender.f_code.co_name):
        case "multiprocessing.connection", "send" if sender:
            return sender.f_locals.get("self")
        case "multiprocessing.queues", "put" if sender:
            return getattr(sender.f_locals.get("self"), "_writer", None)
        case "multiprocessing.queues", "_feed":
            # Not by f_locals, whose copy would keep this message for as long as the thread runs.
            for argument in getattr(threading.current_thread(), "_args", ()):
                if getattr(argument, "__name__", None) == "send_bytes":
                    return argument.__self__
    return None


def _leads_to_a_data_loader(writer: object) -> bool:
    """A DataLoader ends a worker only when it wants no more of its batches.

    PyTorch's own tensors rely on that too, since their receiver fetches them from the sender.
    """
    process = multiprocessing.current_process()
    target = getattr(process, "_target", None)
    return getattr(target, "__module__", None) == "torch.utils.data._utils.worker" and any(
        getattr(argument, "_writer", None) is writer for argument in getattr(process, "_args", ())
    )


def _watch(inode: int, descriptor: int) -> _Pipe:
    if not _pipes:
        threading.Thread(target=_drop_the_unread, name="tensord-queues", daemon=True).start()
    _pipes[inode] = _Pipe(os.open(f"/proc/self/fd/{descriptor}", os.O_PATH))
    return _pipes[inode]


def _drop_the_unread() -> None:
    """Runs for as long as there are pipes."""
    is_needed = True
    while is_needed:
        time.sleep(_PROBE_INTERVAL)
        with _imports.lock:
            unread = [_pipes.pop(i) for i, pipe in list(_pipes.items()) if not pipe.has_readers()]
            is_needed = bool(_pipes)
        for pipe in unread:
            os.close(pipe.handle)
            for socket in pipe.sockets:
                with contextlib.suppress(Error):
                    _native.connect(socket, 10).drop_references(pipe.carrier)


def _forget_the_parents() -> None:
    while _pipes:
        os.close(_pipes.popitem()[1].handle)


os.register_at_fork(after_in_child=_forget_the_parents)
