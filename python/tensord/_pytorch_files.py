"""PyTorch's own checkpoints. They are pickles, and are read so that none of their code runs.

What we write is an ordinary checkpoint of the bundle's state. Where reading that would not give the
same bundle again, the archive has one more entry, which torch.load passes over: see _record_for().
"""

from __future__ import annotations

import contextlib
import encodings.cp437  # noqa: F401  (As below, for zipfile.)
import os
import re
import struct
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from tensord import _composites, _imports, _kinds, _native, _stand_ins
from tensord._bundle import Bundle
from tensord._dtypes import NOT_IN_NUMPY
from tensord._errors import Error, InvalidArgument, Unsupported, from_os
from tensord._leaves import Views
from tensord._native import Tensor
from tensord._notes import Node
from tensord._rebuild import Builder
from tensord._state import MAX_DEPTH, Flattened

# torch.load and torch.save would import it later, when nothing holds back a fork.
with contextlib.suppress(ImportError):
    import torch.utils.serialization

SAFE_TORCH = (2, 10)  # Before it, a file can break out of weights_only (CVE-2026-24747).
RECORD = "tensord.record"


def read(path: str, files: list[_native.Shard], skip: Collection[str]) -> Flattened:
    """What the files hold that the library has chosen for the path."""
    if _imports.torch_version() < SAFE_TORCH:
        raise Unsupported(
            f"PyTorch {torch.__version__} cannot read a checkpoint without the risk of running its "
            "code; upgrade to 2.10 or later, or use safetensors"
        )
    if files[0][1]:
        return Flattened(_merge_shards(files), skip=skip, is_pickled=True)
    state, record = _read_file(files[0][0])
    if record is not None:
        return _from_record(state, record, skip)
    if isinstance(state, _stand_ins.StandIn) and not state.name.startswith("numpy"):
        raise Unsupported(
            f"it holds an object of the class {state.name!r}, which only its own code can rebuild; "
            "save its state_dict() instead"
        )
    is_tree = isinstance(state, Mapping | list | tuple)
    return Flattened(state if is_tree else {Path(path).stem: state}, skip=skip, is_pickled=True)


def _merge_shards(files: list[_native.Shard]) -> dict[Any, Any]:
    """The index decides which file has a key. On one that it omits, the files must agree."""
    indexed = {key for _, keys in files for key in keys}
    state: dict[Any, Any] = {}
    for file, keys in files:
        part, ours, name = _read_file(file)[0], set(keys), os.fsdecode(file)
        for key in keys:
            if not isinstance(part, dict) or key not in part:
                raise InvalidArgument(f"the index puts {key!r} in {name!r}, which lacks it")
        for key, value in part.items():
            if key in state and key not in indexed and not _are_equal(state[key], value):
                raise InvalidArgument(
                    f"{key!r} differs between {name!r} and another shard, and the index omits it"
                )
            if key in ours or key not in indexed:
                state[key] = value
    return state


def _are_equal(a: object, b: object) -> bool:
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and torch.equal(a, b)


def _read_file(path: bytes) -> tuple[Any, Any]:
    """Its state, and our record if it has one."""
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):  # From before PyTorch 1.6.
                file.seek(0)
                return _unpickle(file, None), None
            with zipfile.ZipFile(file) as archive:
                entries = archive.infolist()
                can_map = all(_can_be_mapped(file, entry) for entry in entries)
                # By its own name, PyTorch could refuse it, or take it for another format.
                state = _unpickle(f"/proc/self/fd/{file.fileno()}", can_map)
                for entry in entries:
                    if entry.filename.partition("/")[2] == RECORD:
                        with archive.open(entry) as record:
                            return state, torch.load(record, "cpu", weights_only=True, mmap=False)
                return state, None
    except (Error, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise InvalidArgument(
            f"it is damaged, or PyTorch cannot read it safely: {_cause(error)}"
        ) from None


def _can_be_mapped(file: IO[bytes], entry: zipfile.ZipInfo) -> bool:
    """PyTorch takes it on trust that a storage is neither compressed nor moved out of line."""
    if "/data/" not in entry.filename or entry.file_size == 0:
        return True
    # The entry's header has 30 bytes, which end with the lengths of the two fields that follow.
    lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, entry.header_offset + 26))
    start: int = entry.header_offset + 30 + sum(lengths)
    return entry.compress_type == zipfile.ZIP_STORED and start % 16 == 0


def _unpickle(file: str | IO[bytes], can_map: bool | None) -> Any:
    # The lock also keeps two of our loads from seeing each other's stand-ins.
    with _imports.lock:
        is_zip = can_map is not None
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)) if is_zip else []
        stand_ins = [_stand_ins.for_name(name) for name in names]
        with torch.serialization.safe_globals([(each, each.name) for each in stand_ins]):
            while True:
                try:
                    return torch.load(file, "cpu", weights_only=True, mmap=bool(can_map))
                except Exception as error:
                    if _stand_ins.adapt(stand_ins, error):
                        continue
                    if not (unknown := [name for name in names if not _stand_ins.is_known(name)]):
                        raise
                    raise InvalidArgument(
                        f"it holds more than weights, and needs the code of {unknown[:5]!r}: "
                        f"{_cause(error)}"
                    ) from None


def _cause(error: Exception) -> str:
    """One line, without PyTorch's advice to run the file's code."""
    text = str(error).partition("WeightsUnpickler error:")[2] or str(error)
    lines = [line for line in text.splitlines() if line.strip() and "Weights only load" not in line]
    cause = (lines or [str(error) or type(error).__name__])[0].strip()[:300]
    if re.match(r"Unsupported operand (149|14[02]|6[67])$", cause):
        return "it was saved with a pickle_protocol above 2"
    return repr(cause)[1:-1]


def write(source: Bundle | Tensor, path: bytes) -> None:
    def fill(descriptor: int) -> None:
        try:
            # Anew, since adding to an archive means reading it.
            with open(f"/proc/self/fd/{descriptor}", "r+b") as file, source.read():
                if isinstance(source, Tensor):
                    view = source.torch()  # torch.save would write all of its storage.
                    is_part = view.nbytes < view.untyped_storage().nbytes()
                    torch.save(view.clone() if is_part else view, file)
                else:
                    _write_bundle(source, file)
        except Error:
            raise
        except (OSError, RuntimeError) as error:
            raise from_os(error) from None

    _native.replace_file(path, fill)


def _write_bundle(bundle: Bundle, file: IO[bytes]) -> None:
    views = Views(bundle._members, bundle._tensors)
    state = _CheckpointBuilder(views, bundle).state()
    tensors = dict(_tensors_in(state))
    _check_one_dtype_for_each_storage(tensors)
    torch.save(state, file)
    if (record := _record_for(bundle, state, tensors, views)) is not None:
        with zipfile.ZipFile(file, "a") as archive:
            folder = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{folder}/{RECORD}", "w", force_zip64=True) as entry:
                torch.save(record, entry)


class _CheckpointBuilder(Builder):
    """The state in the types that torch.load takes by default, unless a checkpoint had others."""

    def __init__(self, views: Views, bundle: Bundle) -> None:
        super().__init__(views, bundle._all_metadata)
        self._tensors = bundle._tensors
        self._is_exact = bool(self.note().get("pickled"))

    def _join(self, kind: str, content: object, detail: Node) -> object:
        if self._is_exact or _kinds.KINDS[kind].is_plain:
            return super()._join(kind, content, detail)
        if kind == "pathless item":
            return _listed(super()._join(kind, content, detail))
        return tuple(content) if isinstance(content, list) else content  # It may be a dict's key.

    def _from_array(self, kind: str, key: str, detail: Node) -> object:
        if kind in ("bytes", "long"):
            return super()._from_array(kind, key, detail)
        if key in self._arrays:
            array: Any = super()._from_array(kind, key, detail)
            return array if self._is_exact else _listed(array)
        if self._is_exact and self._tensors[key]._dtype_name not in NOT_IN_NUMPY:
            return super()._from_array(kind, key, detail)
        return self._tensor(key)


def _listed(array: Any) -> object:
    """Strings, dates or records, as lists of what torch.load takes."""
    if array.dtype.names is not None:
        return {name: _listed(array[name]) for name in array.dtype.names}
    return (
        array if array.dtype.kind in "biufSUV" and array.dtype.char != "g" else array.astype(str)
    ).tolist()


def _tensors_in(
    value: object, prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, torch.Tensor]]:
    """Those under keys that any Python spells alike, each as the member that it would be."""
    if isinstance(value, torch.Tensor):
        if _composites.is_composite(value):
            yield from (
                (f"{prefix[:-1]}#{k}", t) for k, t in _composites.take_apart(value)[0].items()
            )
        else:
            yield prefix[:-1], value
    elif isinstance(value, dict | list | tuple) and depth <= MAX_DEPTH:
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(part) in (str, int):
                yield from _tensors_in(item, f"{prefix}{part}.", depth + 1)


def _check_one_dtype_for_each_storage(tensors: Mapping[str, torch.Tensor]) -> None:
    first_in: dict[int, str] = {}
    for key, tensor in tensors.items():
        first = first_in.setdefault(tensor.untyped_storage().data_ptr(), key)
        if tensor.numel() > 0 and tensors[first].dtype != tensor.dtype:
            raise Unsupported(
                f"{first!r} and {key!r} are views of one storage in different dtypes, which "
                "torch.save refuses; save to safetensors"
            )


def _record_for(
    bundle: Bundle, state: Any, tensors: Mapping[str, torch.Tensor], views: Views
) -> dict[str, Any] | None:
    """All the metadata, and each member in order, as its key in the state if it is in there."""
    with contextlib.suppress(Error):
        read_back = Flattened(state, is_pickled=True)
        if (list(read_back.tensors), read_back.metadata) == (list(bundle), bundle._all_metadata):
            return None
    places = {_identity(tensor): key for key, tensor in tensors.items()}
    members = {key: views.tensor(key) for key in bundle}
    return {
        "members": {key: places.get(_identity(view), view) for key, view in members.items()},
        "metadata": bundle._all_metadata,
    }


def _identity(view: torch.Tensor) -> object:
    return view.data_ptr(), view.dtype, view.shape, view.stride()


def _from_record(state: Any, record: Any, skip: Collection[str]) -> Flattened:
    flat = Flattened({}, skip=skip)
    try:
        tensors = dict(_tensors_in(state))
        members = {k: tensors[t] if type(t) is str else t for k, t in record["members"].items()}
        flat.take(members, dict(record["metadata"]))
    except (LookupError, TypeError, AttributeError, _kinds.CannotStore) as error:
        raise InvalidArgument(f"its entry {RECORD} does not fit the rest: {error!r}") from None
    return flat
