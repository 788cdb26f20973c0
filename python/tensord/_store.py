"""Stores: connections to a daemon, and the names in it."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from tensord import _feeds, _imports, _lookup, _native, _reports
from tensord._bundle import Bundle, StagedBundle
from tensord._channel import Channel
from tensord._columns import parse_fields
from tensord._cuda import device_name
from tensord._dtypes import name_of
from tensord._errors import (
    AlreadyExists,
    Conflict,
    InvalidArgument,
    Unsupported,
    WrongType,
    context,
)
from tensord._feeds import Follower, Watch
from tensord._latest import Latest
from tensord._native import Tensor
from tensord._reports import Entry, Holder, LockReport, Status
from tensord._table import Table
from tensord._views import handle

if TYPE_CHECKING:
    import torch

    from tensord._dtypes import DTypeLike
    from tensord._state import Flattened
    from tensord._table import FieldSpec

    Layout = Mapping[str, tuple[int | Sequence[int], DTypeLike]]

T = TypeVar("T")


def _optional_device(device: object) -> str | None:
    return None if device is None else device_name(device)


def _path_bytes(path: object, what: str) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike):
        raise WrongType(f"{what} must be a path, not {type(path).__name__}")
    return os.fsencode(path)


def _as_dict(mapping: object, what: str) -> dict[Any, Any]:
    if not isinstance(mapping, Mapping | None):
        raise WrongType(f"{what} must be a dict, not {type(mapping).__name__}")
    return dict(mapping or {})


def _specs(layout: object, what: str) -> dict[str, tuple[Any, str]]:
    specs = {}
    for key, spec in _as_dict(layout, what).items():
        if not isinstance(spec, tuple | list) or len(spec) != 2:
            raise WrongType(f"the layout of {key!r} must be (shape, dtype)")
        specs[key] = spec[0], name_of(spec[1])
    return specs


def _pull_options(
    token_file: object,
    tls_ca_file: object,
    device: object,
    sharing: str | None,
    on_progress: Callable[[int, int], object] | None,
    on_warning: Callable[[str], object] | None = None,
) -> _native._PullOptions:
    for what, callback in ("on_progress", on_progress), ("on_warning", on_warning):
        if callback is not None and not callable(callback):
            raise WrongType(f"{what} must be callable, not {type(callback).__name__}")
    token = b"" if token_file is None else _path_bytes(token_file, "token_file")
    authorities = b"" if tls_ca_file is None else _path_bytes(tls_ca_file, "tls_ca_file")
    return token, authorities, _optional_device(device) or "cpu", sharing, on_progress, on_warning


def _difference(bundle: Bundle, specs: dict[str, tuple[Any, str]]) -> str | None:
    """The first way in which its members are not those, in whatever order."""
    for key, (shape, dtype) in specs.items():
        if key not in bundle:
            return f"that lacks {key!r}"
        member, sizes = bundle[key], np.ravel(shape).tolist()
        if (member.dtype, list(member.shape)) != (dtype, sizes):
            return f"whose {key!r} is {member.dtype} {list(member.shape)}, not {dtype} {sizes}"
    return next((f"that also has {key!r}" for key in bundle if key not in specs), None)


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
        *,
        cuda_sharing: str | None = None,
        atomic: bool = False,
        undo_bytes: int | str | None = None,
    ) -> Tensor:
        """A new tensor. With a name it lives until it is deleted; without, while anyone holds it.

        With `exist_ok`, a tensor of that name, shape, dtype and device is opened and left as it is.
        `cuda_sharing` is "vmm" or "ipc", here and in other methods; by default the daemon picks.

        If it is `atomic`, every op and every write() block happens whole or not at all: a death, an
        interruption or an exception undoes it. That takes an undo log of the tensor's size, or of
        `undo_bytes`, such as "64MiB", if no write changes more.
        """
        return self._connection.create(
            name,
            shape,
            name_of(dtype),
            _optional_device(device) or "cpu",
            fill,
            exist_ok,
            cuda_sharing,
            atomic,
            undo_bytes,
        )

    def put(
        self,
        name: str | None,
        array: object,
        overwrite: bool = False,
        *,
        device: str | torch.device | None = None,
        cuda_sharing: str | None = None,
        atomic: bool = False,
        undo_bytes: int | str | None = None,
    ) -> Tensor:
        """A contiguous copy of an array, a tensor or a list. The name appears once all of it is in.

        `overwrite` rebinds a name that is taken. Holders of the old tensor can still read it, but
        their writes and waits raise Conflict. The device is the array's own by default.
        `atomic` and `undo_bytes` are as for create().
        """
        return self._connection.put(
            name,
            array,
            _optional_device(device),
            None,
            None,
            overwrite,
            cuda_sharing,
            atomic,
            undo_bytes,
        )

    def put_many(
        self,
        arrays: Mapping[str, object],
        overwrite: bool = False,
        *,
        device: str | torch.device | None = None,
        cuda_sharing: str | None = None,
    ) -> dict[str, Tensor]:
        """As put() for each name, but far faster. All the names appear at once, or none does."""
        if not isinstance(arrays, Mapping):
            raise WrongType(f"put_many takes a dict of arrays, not {type(arrays).__name__}")
        items = [*arrays.items()]
        made = self._connection.put_many(items, _optional_device(device), overwrite, cuda_sharing)
        return {item[0]: tensor for item, tensor in zip(items, made, strict=True)}

    def tensor(
        self, x: object, dtype: DTypeLike | None = None, device: str | torch.device | None = None
    ) -> Tensor:
        """An unnamed copy of `x`, with its dtype and device unless others are given."""
        wanted = None if dtype is None else name_of(dtype)
        return self._connection.put(None, x, _optional_device(device), wanted, None, False, None)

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

    def open_many(
        self, names: Iterable[str], readonly: bool = False, timeout: float | None = 0
    ) -> dict[str, Tensor]:
        """As open() for each name, but far faster. It gives what they stood for at one moment."""
        if isinstance(names, str | bytes) or not isinstance(names, Iterable):
            raise WrongType(f"open_many takes a list of names, not {type(names).__name__}")
        listed = [*names]
        return dict(zip(listed, self._connection.open_many(listed, readonly, timeout), strict=True))

    def publish(
        self,
        name: str,
        tensors: object,
        metadata: Mapping[str, str] | None = None,
        if_version: int | None = None,
        *,
        device: str | torch.device | None = None,
        cuda_sharing: str | None = None,
        skip: str | Iterable[str] = (),
        atomic: bool = False,
        undo_bytes: int | str | None = None,
        keep: int | None = None,
        persist: bool | None = None,
        evictable: bool | None = None,
    ) -> int:
        """Creates or replaces a bundle with a copy of a dict or a module. Returns its version.

        Readers see all of the old version or all of the new, and Bundle.state() gives it back. Its
        arrays become members and its numbers and strings metadata, under keys joined with dots. A
        value that cannot be stored is Unsupported, unless `skip` has its key or one above it.
        `if_version`, `atomic` and `undo_bytes` are as for stage(). The device is the tensors' own
        by default.

        `keep` is how many versions stay in memory, with the present one. With `persist`, the daemon
        writes them to disk in the background, and serves the last complete one after a reboot. If
        it is `evictable`, it may go when memory is short and nobody maps it. These three stay with
        the name until a later call gives them again, and such a bundle can only be read.
        """
        with _imports.lock:
            from tensord import _notes, _state

        with context(f"publish {name!r}"):
            text = _as_dict(metadata, "the metadata")
            flat = _state.Flattened(tensors, text, _notes.keys_to_skip(skip))
        where = _optional_device(device) or flat.device()
        retention = keep, persist, evictable
        return self._publish(
            name, flat, if_version, None, where, cuda_sharing, atomic, undo_bytes, retention
        )

    def _publish(
        self,
        name: str,
        flat: Flattened,
        if_version: int | None,
        floats: str | None,
        device: str | None,
        sharing: str | None,
        atomic: bool,
        undo_bytes: int | str | None,
        retention: tuple[int | None, bool | None, bool | None],
    ) -> int:
        return self._connection.publish(
            name,
            flat.tensors,
            flat.metadata,
            if_version,
            floats,
            device,
            sharing,
            atomic,
            undo_bytes,
            retention,
        )

    def stage(
        self,
        name: str,
        layout: Layout,
        if_version: int | None = None,
        metadata: Mapping[str, str] | None = None,
        *,
        device: str | torch.device = "cpu",
        cuda_sharing: str | None = None,
        atomic: bool = False,
        undo_bytes: int | str | None = None,
        keep: int | None = None,
        persist: bool | None = None,
        evictable: bool | None = None,
    ) -> StagedBundle:
        """The next version of a bundle, to fill in place inside a `with` block.

        `layout` maps each key to (shape, dtype). With `if_version`, the commit raises Conflict
        unless that is the current version; 0 stands for no bundle.

        `atomic` and `undo_bytes` are as for create(). The members then have one lock and one
        version, and the outermost write() block on any of them is a transaction over them all.
        `keep`, `persist` and `evictable` are as for publish().
        """
        members = _specs(layout, "the layout")
        text = _as_dict(metadata, "the metadata")
        return StagedBundle(
            self._connection.stage(
                name,
                members,
                text,
                if_version,
                device_name(device),
                cuda_sharing,
                atomic,
                undo_bytes,
                (keep, persist, evictable),
                True,
            )
        )

    def bundle(
        self,
        name: str,
        newer_than: int | None = None,
        timeout: float | None = 0,
        readonly: bool = True,
        *,
        version: int | None = None,
    ) -> Bundle:
        """Attaches to the present version, or to one of versions().

        A timeout waits for the name, or for a version that is `newer_than` that one.
        """
        return Bundle(self._connection.bundle(name, newer_than, timeout, readonly, version))

    def versions(self, name: str) -> Sequence[int]:
        """A bundle's versions that are kept, oldest first. The last is the present one."""
        return self._connection.versions(name)

    def rollback(self, name: str, version: int | None = None) -> int:
        """Publishes a kept version again, without a copy. Returns the new, higher version.

        By default that is the one before the present one, so a second rollback undoes the first.
        """
        return self._connection.rollback(name, version)

    def flush(self, name: str, timeout: float | None = None) -> int:
        """Waits until the present version, or a later one, is on disk. Returns that version.

        The bundle must have `persist`. A full disk raises OutOfMemory, and a read-only one
        PermissionDenied; the last complete version stays there.
        """
        return self._connection.flush(name, timeout)

    def _stage_on_host(
        self,
        name: str,
        specs: Mapping[str, tuple[Any, str]],
        metadata: dict[str, str],
        *,
        keep: int | None = None,
        persist: bool | None = None,
        evictable: bool | None = None,
        is_cleared: bool = False,
    ) -> StagedBundle:
        """As stage(), for a caller that writes every byte, and so need not wait for zeros."""
        retention = keep, persist, evictable
        return StagedBundle(
            self._connection.stage(
                name, dict(specs), metadata, None, "cpu", None, False, None, retention, is_cleared
            )
        )

    def get_or_publish(
        self,
        name: str,
        build: Callable[..., object],
        layout: Layout | None = None,
        timeout: float | None = None,
        *,
        device: str | torch.device | None = None,
    ) -> Bundle:
        """The bundle of that name. If there is none, one caller builds it while the others wait.

        `build()` returns what publish() takes or, given a layout, `build(staged)` fills one. If it
        raises or its process dies, another caller builds. A bundle that is there with another
        layout, or on another device than the one given, raises AlreadyExists.
        """
        if not callable(build):
            raise WrongType(f"build must be callable, not {type(build).__name__}")

        specs = None if layout is None else _specs(layout, "the layout")
        wanted = _optional_device(device)

        def publish() -> None:
            # What someone publishes during the build must stay. A lost bundle is in the way.
            is_lost = any(entry.lost and entry.name == name for entry in self.list(name))
            if_version = None if is_lost else 0
            if layout is None:
                built = build()
                with contextlib.suppress(Conflict):
                    self.publish(name, built, if_version=if_version, device=device)
            else:
                with self.stage(name, layout, if_version, device=device or "cpu") as staged:
                    build(staged)
                    with contextlib.suppress(Conflict):
                        if staged.version == 0:
                            staged.commit()

        bundle = Bundle(self._connection.get_or_publish(name, publish, timeout))
        difference = None if specs is None else _difference(bundle, specs)
        where = next((tensor.device for tensor in bundle.values()), wanted)
        if wanted not in (None, where):
            difference = f"on {where}, not on {wanted}"
        if difference is not None:
            raise AlreadyExists(
                f"get_or_publish {name!r}: the name is taken by a bundle {difference}; delete it, "
                "or use another name"
            )
        return bundle

    def latest(self, name: str, make: Callable[[Bundle], T]) -> Latest[T]:
        """Follows a bundle: `make(bundle)` builds an object for each version, in the background.

        Its get() gives the newest that is ready. Use it in a `with` block, or close() it.
        """
        return Latest(self, name, make)

    def channel(
        self,
        name: str | None,
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        slots: int | None = None,
        overflow: Literal["block", "drop_oldest"] | None = None,
        fields: Layout | None = None,
        timeout: float | None = 0,
        *,
        capacity: int | str | None = None,
        broadcast: bool | None = None,
    ) -> Channel:
        """A channel whose messages are one tensor of that shape, the `fields`, or free-form.

        `fields` maps each key to (shape, dtype). A free-form message is any state of up to
        `capacity` bytes, which may be text such as "8MiB". With `broadcast`, each message goes to
        every subscriber. A new channel is float32, has 8 slots and blocks, unless told otherwise.
        An existing one is opened, and raises AlreadyExists if it differs. With no shape, fields or
        capacity it only opens, and a timeout waits for the name to appear.
        """
        if (fields is not None) + (capacity is not None) + (
            shape is not None or dtype is not None
        ) > 1:
            raise InvalidArgument("give either fields, a capacity, or a shape and a dtype")
        if shape is not None:
            fields = {"": (shape, "float32" if dtype is None else dtype)}
        if isinstance(capacity, bool | dict):
            raise WrongType(f"the capacity must be a number of bytes, not {capacity!r}")
        layout = capacity if fields is None else _specs(fields, "fields")
        if layout is not None:
            return Channel(
                self._connection.create_channel(name, layout, slots, overflow, broadcast)
            )
        if name is None or any(given is not None for given in (dtype, slots, overflow, broadcast)):
            raise InvalidArgument("a new channel needs a shape, fields or a capacity")
        return Channel(self._connection.open_channel(name, timeout))

    def table(
        self,
        name: str | None,
        fields: Mapping[str, FieldSpec] | None = None,
        capacity: int | None = None,
        timeout: float | None = 0,
    ) -> Table:
        """A table with those `fields`, which grows, or else keeps its newest `capacity` rows.

        `fields` maps each key to (shape, dtype), str or bytes. A shape of None, or one that begins
        with None, has a length of its own in each row. An existing table is opened, and raises
        AlreadyExists if it differs. Without `fields` it only opens, and a timeout waits for the
        name to appear.
        """
        if fields is not None:
            return Table(self._connection.create_table(name, parse_fields(fields), capacity))
        if name is None or capacity is not None:
            raise InvalidArgument("a new table needs fields")
        return Table(self._connection.open_table(name, timeout))

    def load(
        self,
        name: str,
        path: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        device: str | torch.device = "cpu",
        *,
        cuda_sharing: str | None = None,
        skip: str | Iterable[str] = (),
        atomic: bool = False,
        undo_bytes: int | str | None = None,
        keep: int | None = None,
        persist: bool | None = None,
        evictable: bool | None = None,
    ) -> int:
        """Creates or replaces the name from a file or a model's folder. Returns its version.

        A .npy file is a tensor. safetensors, .npz, HDF5 and PyTorch's checkpoints are bundles, and
        Arrow and Parquet tables, whose floats `dtype` converts. The content decides the format. An
        entry that cannot be kept is Unsupported, unless `skip` has its key or one above it.
        `atomic` and `undo_bytes` are as for stage(), and `keep`, `persist` and `evictable` as for
        publish().
        """
        with _imports.lock:
            from tensord import _notes

        keys = _notes.keys_to_skip(skip)
        file = _path_bytes(path, "the file")
        floats = None if dtype is None else name_of(dtype)
        where = _optional_device(device) or "cpu"
        retention = keep, persist, evictable
        loaded = self._connection.load(
            name, file, where, floats, cuda_sharing, keys, atomic, undo_bytes, retention
        )
        if loaded is None:
            with context(f"load {name!r}: {os.fsdecode(file)!r}"):
                if where != "cpu" or atomic or keep not in (None, 1) or persist or evictable:
                    raise Unsupported(
                        "it is a table, which takes no device, atomic, keep, persist or evictable"
                    )
                _imports.require_pyarrow()
                with _imports.lock:
                    from tensord import _table_files
                return _table_files.read(self._connection, file, floats, keys).give_name(name)
        if isinstance(loaded, list):
            with context(f"load {name!r}: {os.fsdecode(file)!r}"):
                _imports.require_torch("a checkpoint of PyTorch's")
                with _imports.lock:
                    from tensord import _pytorch_files
                flat = _pytorch_files.read(os.fsdecode(file), loaded, keys)
                return self._publish(
                    name, flat, None, floats, where, cuda_sharing, atomic, undo_bytes, retention
                )
        version, skipped = loaded
        for message in skipped:
            warnings.warn(message, stacklevel=2)
        return version

    def save(self, name: str, path: str | os.PathLike[str], *, format: str | None = None) -> None:
        """Writes a consistent snapshot, which replaces the file whole or not at all.

        The extension picks the format: .npy, .npz, .h5, .pt, or else safetensors, and for a table
        .arrow or .parquet. `format` overrules it: "safetensors", "npy", "npz", "hdf5", "pytorch",
        "arrow" or "parquet".
        """
        file = _path_bytes(path, "the file")
        chosen = _native.format_to_save(file, format or "")
        if chosen not in ("pytorch", "arrow", "parquet"):
            self._connection.save(name, file, chosen)
            return
        kind = _lookup.kind_of(self, name) if isinstance(name, str) else None
        with context(f"save {name!r}: {os.fsdecode(file)!r}"):
            if kind is not None and (kind == "table") == (chosen == "pytorch"):
                raise InvalidArgument(
                    f"it is a {kind}, but tables go only in Arrow and Parquet, "
                    "which hold nothing else"
                )
            if chosen != "pytorch":
                _imports.require_pyarrow()
                with _imports.lock:
                    from tensord import _table_files
                _table_files.write(self.table(name)._handle, file, chosen)
                return
            _imports.require_torch("a checkpoint of PyTorch's")
            with _imports.lock:
                from tensord import _pytorch_files
            source = self.bundle(name) if kind == "bundle" else self.open(name, readonly=True)
            _pytorch_files.write(source, file)

    def pull(
        self,
        name: str,
        source: str,
        *,
        token_file: str | os.PathLike[str] | None = None,
        tls_ca_file: str | os.PathLike[str] | None = None,
        device: str | torch.device = "cpu",
        cuda_sharing: str | None = None,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> int:
        """Copies a tensor or a bundle from the daemon at "HOST:PORT". Returns its version here.

        It is verified, and then replaces the name atomically. A pull that fails changes nothing.
        The token is in `token_file`, or else $TENSORD_TOKEN. `tls_ca_file` has the authorities to
        trust, by default the system's. `on_progress` gets the bytes so far, and those in all.
        """
        options = _pull_options(token_file, tls_ca_file, device, cuda_sharing, on_progress)
        return self._connection.pull(name, source, options)

    def follow(
        self,
        name: str,
        source: str,
        *,
        token_file: str | os.PathLike[str] | None = None,
        tls_ca_file: str | os.PathLike[str] | None = None,
        device: str | torch.device = "cpu",
        cuda_sharing: str | None = None,
        on_progress: Callable[[int, int], object] | None = None,
        on_warning: Callable[[str], object] | None = None,
    ) -> Follower:
        """Pulls now and after each change there, in the background, while the result is kept.

        `for` and `async for` give the versions here, skipping those that the loop is too slow for.
        It outlasts either daemon's restart. `on_warning` is told why it must try again, and by
        default the logger "tensord" is. Both callbacks run on its thread.
        """
        options = _pull_options(
            token_file, tls_ca_file, device, cuda_sharing, on_progress, on_warning
        )
        return _feeds.follow(self._connection, name, source, options)

    def watch(self, prefix: str = "") -> Watch:
        """Each change to a name with the prefix from now on, in order, for `for` and `async for`.

        It outlasts the daemon's restart. It never skips a change: it raises Conflict instead.
        """
        return _feeds.watch(self._connection, prefix)

    def delete(self, name: str) -> None:
        """Removes a name, its earlier versions and its file. Holders keep what they have mapped."""
        self._connection.delete(name)

    def list(self, prefix: str = "") -> Sequence[Entry]:
        """The names that start with the prefix, in order."""
        return _reports.entries(self._connection, prefix)

    def status(self) -> Status:
        """The daemon's memory and counts."""
        return _reports.status(self._connection)

    def locks(self, prefix: str = "") -> LockReport:
        """Who holds the locks of the names with the prefix, or of NAME:KEY, and what is torn."""
        return _reports.locks(self._connection, prefix)

    def holders(self) -> Sequence[Holder]:
        """Who maps what, and what unclaimed references keep: the largest 1,000, largest first."""
        return _reports.holders(self._connection)

    def shutdown(self, purge: bool = False) -> None:
        """Stops the daemon. Without `purge`, the next on this socket serves the tensors again."""
        self._connection.shutdown(purge)

    def close(self) -> None:
        """Stops and purges a temporary store that this process made. Otherwise does nothing."""
        self._connection.close()

    def __contains__(self, name: object) -> bool:
        """Whether there is such a NAME, or NAME:KEY. It maps nothing."""
        return self._connection.contains(name)

    def __getitem__(self, name: str) -> Any:
        """What open(), bundle(), channel() or table() gives, for NAME or NAME:KEY."""
        return _lookup.item(self, name)

    def __setitem__(self, name: str, value: Tensor) -> None:
        """Only for `store[name] += x`, which ends by assigning the tensor that it has updated."""
        is_update = isinstance(value, Tensor) and value.name == name and name in self
        if not (
            is_update and isinstance(present := self[name], Tensor) and value._is_same_view(present)
        ):
            raise WrongType(f"a store's names cannot be assigned; use store.put({name!r}, value)")

    __iter__ = None  # Python would otherwise iterate by store[0], store[1] and so on.

    def _ipython_key_completions_(self) -> Sequence[str]:
        return _lookup.complete_names(self)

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

    Only that last one is started if it is not running. `timeout` is how long this and later calls
    wait for a daemon that is restarting or does not answer. With 0, a missing one fails at once.
    """
    return Store(
        _native.connect(_path_bytes("" if socket is None else socket, "the socket"), timeout)
    )


def temporary(memory_limit: int | str | None = None) -> Store:
    """Starts a private daemon, with a limit in bytes or such as "1GiB". Use it in a `with` block.

    It is purged on leaving the block, when its last tensor or handle goes, or when this process
    ends. Tensors that are still held stay valid. If the daemon is killed too, this user's next
    one frees the memory.
    """
    return Store(_native.temporary("" if memory_limit is None else str(memory_limit)))
