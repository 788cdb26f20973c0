"""From a state to a bundle's members and metadata, as _notes.py describes them."""

from __future__ import annotations

import contextlib
import json
import sys
from collections import OrderedDict
from collections.abc import Collection, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from tensord import _composites, _kinds, _notes
from tensord._arrays import describe, is_array, is_module, is_torch
from tensord._bundle import Bundle
from tensord._cuda import device_of
from tensord._dtypes import name_of
from tensord._errors import Error, InvalidArgument, Unsupported, WrongType
from tensord._kinds import CannotStore
from tensord._native import Tensor
from tensord._notes import Node
from tensord._stand_ins import StandIn

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

MAX_DEPTH = 32
MAX_ENTRIES = 5_000_000
LONG_LIST = 10_000  # Beyond this, numbers and strings are one member rather than metadata each.
_METADATA_BYTES = 8 << 20  # Half of what a bundle may have. What is beyond goes into the note.
_SCALARS = frozenset({type(None), bool, int, float, str})
_HUGE = 2**2000  # Python refuses to write the digits of a number that is far larger.


class Flattened:
    """What publish() stores for a state: all of it but the keys in `skip`, or it raises.

    `metadata` is the caller's own. In a checkpoint that `is_pickled`, a list is never a tensor.
    """

    def __init__(
        self,
        state: object,
        metadata: Mapping[str, str] | None = None,
        skip: Collection[str] = (),
        is_pickled: bool = False,
    ) -> None:
        self.tensors: dict[str, object] = {}
        self.metadata = dict(metadata or {})
        self._skip = frozenset(skip)
        self._is_pickled = is_pickled
        self._is_plain = True
        self._is_in_module = False
        self._entries = 0
        self._room = _METADATA_BYTES
        self._composites: dict[str, object] = {}
        self._parts: set[str] = set()  # The members that make up those.
        self._arrays: dict[str, str] = {}
        self._buffers: list[str] = []
        # The devices of members that we have made arrays of. None if the value was on no device.
        self._origins: dict[str, str | None] = {}
        if isinstance(state, Bundle):
            self.take(state._tensors, state._all_metadata)
            return
        if not (is_module(state) or isinstance(state, Mapping | list | tuple)):
            raise WrongType(f"expected a dict of tensors or a module, not {type(state).__name__}")
        note = self._note_for(self._add_for("", state, "", 0))
        self._check_parts()
        notes = {
            _notes.STATE: note,
            _notes.COMPOSITES: self._composites,
            _notes.ARRAYS: self._arrays,
        }
        self.metadata |= {name: _notes.written(note) for name, note in notes.items() if note}

    def take(self, tensors: Mapping[str, object], metadata: Mapping[str, str]) -> None:
        """Adds what is flat already."""
        self.tensors = {k: t for k, t in tensors.items() if not self._is_skipped(k)}
        kept = {
            k: v for k, v in metadata.items() if k.startswith("tensord.") or not self._is_skipped(k)
        }
        self.metadata = kept | self.metadata
        if self._skip and _notes.STATE in metadata:
            skipped = _notes.read(metadata, _notes.SKIPPED) | dict.fromkeys(sorted(self._skip), "")
            self.metadata[_notes.SKIPPED] = _notes.written(skipped)

    def device(self) -> str | None:
        """The GPU that the tensors are on, if arrays of our own making would hide that."""
        if not self._origins:
            return None
        devices = {device_of(x) for key, x in self.tensors.items() if key not in self._origins}
        devices.update(filter(None, self._origins.values()))
        return devices.pop() if len(devices) == 1 and min(devices).startswith("cuda") else None

    def _is_skipped(self, key: str) -> bool:
        return bool(self._skip) and _notes.is_skipped(key, self._skip)

    def _check_parts(self) -> None:
        """No other member may pass for a part of a value that has parts, or for the value."""
        for key in self.tensors if self._arrays or self._composites else ():
            whole, mark, _ = key.rpartition("#")
            is_stray = mark and whole in self._composites and key not in self._parts
            if is_stray or key in self._arrays or key in self._composites:
                raise InvalidArgument(f"two entries have the key {whole if is_stray else key!r}")

    def _note_for(self, tree: Node) -> dict[str, object]:
        note: dict[str, object] = {}
        root = tree[1] if tree[0] in _kinds.KINDS else tree
        entries = root[1] if root[0] == "dict" else []
        if entries and entries[0][1] in (["tensor"], ["array"], ["member"]):
            leaf = entries[0][1]
            if all(type(key) is str and node == leaf for key, node, *_ in entries):
                entries.clear()
                note["rest"] = "array" if leaf == ["array"] else "tensor"
        if tree != ["dict", []]:
            note["tree"] = tree
        if self._buffers:
            note["buffers"] = self._buffers
        if self._is_pickled and not self._is_plain:
            note["pickled"] = True
        return note

    def _add_for(self, key: str | None, value: object, prefix: str | None, depth: int) -> Node:
        """_add(), with `key` to blame if there is one."""
        try:
            return self._add(value, prefix, depth)
        except CannotStore as error:
            if key is None:
                raise
            where = f" at {key!r}; leave it out with skip=[{key!r}]" if depth > 0 else ""
            raise Unsupported(f"tensord cannot store {error}{where}") from None

    def _add(self, value: Any, prefix: str | None, depth: int) -> Node:
        """Returns the value's node. `prefix` is its path and a dot, and None if it has no path."""
        if _is_scalar(value):
            return self._add_scalar(value, prefix)
        if type(value) is dict:  # The usual case, ahead of slower questions.
            return ["dict", self._add_entries(value, prefix, depth + 1)]
        if prefix is not None and is_torch(value):
            return self._add_torch(value, prefix[:-1])
        if isinstance(value, StandIn):
            return self._add(value.revive(), prefix, depth)
        if prefix is not None and is_module(value):
            return self._add_module(value, prefix, depth)
        if not is_torch(value) and (kind := _kinds.kind_of(value, prefix is not None)):
            return self._add_parts(kind, value, prefix, depth)
        if prefix is not None and _is_any_array(value):
            return [self._add_array(value, prefix[:-1])]
        if isinstance(value, Bundle) and value._members.notes():
            return self._add_bundle(value, prefix, depth)
        if isinstance(value, Mapping):
            return ["dict", self._add_entries(value, prefix, depth + 1)]
        if isinstance(value, list | tuple):
            return self._add_sequence(value, prefix, depth + 1)
        if isinstance(value, bytes):
            if prefix is None:
                return ["hex", value.hex()]
            self._add_bytes(f"{prefix[:-1]}#bytes", value)
            return ["bytes"]
        for base in (int, float, str):  # Of a subclass, such as an IntEnum.
            if isinstance(value, base):
                return self._add(getattr(base, f"__{base.__name__}__")(value), prefix, depth)
        if isinstance(value, type):
            raise CannotStore(f"the class {value.__name__!r}")
        raise CannotStore(f"the {_kinds.name_of(type(value)).removeprefix('builtins.')}")

    def _add_bundle(self, bundle: Bundle, prefix: str | None, depth: int) -> Node:
        """Its state, whose NumPy arrays are on the host wherever the bundle is."""
        before = len(self.tensors)
        node = self._add(bundle.state(), prefix, depth)
        if bundle._device != "cpu":
            added = islice(reversed(self.tensors), len(self.tensors) - before)
            self._origins |= dict.fromkeys(added, bundle._device)
        return node

    def _add_parts(self, kind: str, value: object, prefix: str | None, depth: int) -> Node:
        self._is_plain &= _kinds.KINDS[kind].is_plain
        content, detail = _kinds.KINDS[kind].split(value)
        return [kind, self._add(content, prefix, depth), self._add(detail, None, depth)]

    def _add_entries(self, mapping: Mapping[Any, Any], prefix: str | None, depth: int) -> Node:
        entries: list[Node] = []
        for part, value in mapping.items():
            is_simple = type(part) is str or (type(part) is int and _is_scalar(part))
            name = part if is_simple else _name_for(part, len(entries))
            node = self._add_item(name, value, prefix, depth)
            if node == ["skipped"]:
                continue
            if is_simple:
                entries.append([part, node])
            else:
                key = None if prefix is None else prefix + name
                entries.append([self._add_for(key, part, None, depth), node, name])
        return entries

    def _add_sequence(self, items: Any, prefix: str | None, depth: int) -> Node:
        kind = "list" if isinstance(items, list) else "tuple"
        is_long = prefix and len(items) > LONG_LIST
        if (prefix is None or is_long) and all(map(_is_scalar, items)):
            self._entries += len(items) // 100
            if prefix is None:
                return [kind, list(items)]
            if not any(key.startswith(prefix) for key in self._skip):
                self._add_bytes(f"{prefix[:-1]}#json", json.dumps(items).encode())
                return ["long", kind]
        return [kind, [self._add_item(i, item, prefix, depth) for i, item in enumerate(items)]]

    def _add_item(self, part: object, value: object, prefix: str | None, depth: int) -> Node:
        key = None if prefix is None else f"{prefix}{part}"
        if key is not None and self._is_skipped(key):
            return ["skipped"]
        self._entries += 1
        if depth > MAX_DEPTH + 1:
            raise InvalidArgument(f"{(key or 'a key')[:80]!r} nests more than {MAX_DEPTH} deep")
        if self._entries > MAX_ENTRIES:
            raise InvalidArgument(f"there are more than {MAX_ENTRIES} entries")
        if key is None:
            return self._add(value, None, depth)
        numbers = self._try_numbers(value, key) if depth == 1 and isinstance(value, list) else None
        return numbers or self._add_for(key, value, key + ".", depth)

    def _try_numbers(self, items: Any, key: str) -> Node:
        """A list of numbers in the root is a tensor, as for put(), unless it is ragged or mixed."""
        if self._is_pickled or self._is_in_module or not _starts_with_a_number(items):
            return None
        if any(skipped.startswith(key + ".") for skipped in self._skip):
            return None
        try:
            exact, tensor = self._add(items, None, 1), describe(items, None)
        except (Error, CannotStore):
            return None
        self._put(key, tensor)
        self._origins[key] = None
        return ["numbers", exact]

    def _add_scalar(self, value: object, prefix: str | None) -> Node:
        """It is metadata if it can be. Otherwise it is its own node."""
        if prefix is None or (key := prefix[:-1]) in self.metadata or key.startswith("tensord."):
            return value
        # An int's digits are its JSON, in a tenth of the time. A random state has hundreds.
        text = str(value) if type(value) in (str, int) else json.dumps(value)
        try:
            size = len(key.encode()) + len(text.encode())
        except UnicodeEncodeError:  # Such as a file's name that is not UTF-8.
            return value
        if size > self._room:
            return value
        self._room -= size
        self.metadata[key] = text
        return ["text" if isinstance(value, str) else "json"]

    def _add_bytes(self, key: str, data: bytes) -> None:
        self._put(key, np.frombuffer(data, np.uint8))
        self._origins[key] = None

    def _add_array(self, value: Any, key: str) -> str:
        if isinstance(value, Tensor):
            self._put(key, value)
            return "member"
        self._is_plain = False
        if not isinstance(value, np.ndarray | np.generic):  # Of another library, such as JAX.
            self._put(key, value)
            return "tensor" if hasattr(value, "__cuda_array_interface__") else "array"
        if _has_a_tensors_dtype(value):
            self._put(key, value)
            if isinstance(value, np.generic):
                self._origins[key] = None
        else:
            self._arrays[key] = _kinds.descr_of(value.dtype)
            self._put(f"{key}#bytes", _bytes_of(value))
            self._origins[f"{key}#bytes"] = None
        return "array" if isinstance(value, np.ndarray) else "item"

    def _add_torch(self, tensor: torch.Tensor, key: str) -> Node:
        if isinstance(tensor, sys.modules["torch.nn.parameter"].UninitializedTensorMixin):
            raise InvalidArgument(f"{key!r} is lazy, and has no values until the module has run")
        if _composites.is_composite(tensor):
            parts, self._composites[key] = _composites.take_apart(tensor)
            for name, part in parts.items():
                self._put(f"{key}#{name}", part)
                self._parts.add(f"{key}#{name}")
        else:
            self._put(key, tensor)
        is_usual = type(tensor) is sys.modules["torch"].Tensor and not tensor.requires_grad
        if self._is_in_module or is_usual or not (kind := _kinds.kind_of(tensor, True)):
            return ["tensor"]
        self._is_plain = False
        return [kind, ["tensor"], tensor.requires_grad]

    def _add_module(self, module: torch.nn.Module, prefix: str, depth: int) -> Node:
        """Its state dict, and beside the tree its other buffers."""
        state = module.state_dict(keep_vars=True)
        was_in_module, self._is_in_module = self._is_in_module, True
        ordered = state if isinstance(state, OrderedDict) else OrderedDict(state)
        node = self._add_parts("module", ordered, prefix, depth)
        for path, part in module.named_modules(remove_duplicate=False):
            for name, buffer in part._buffers.items():
                key = f"{path}.{name}".removeprefix(".")
                is_left_out = name in part._non_persistent_buffers_set and key not in state
                if is_left_out and buffer is not None:
                    self._add_item(key, buffer, prefix, depth + 1)
                    self._buffers.append(prefix + key)
        self._is_in_module = was_in_module
        return node

    def _put(self, key: str, value: object) -> None:
        if key in self.tensors:
            raise InvalidArgument(f"two entries have the key {key!r}")
        self.tensors[key] = value


def _is_scalar(value: Any) -> bool:
    """Whether JSON has it."""
    return type(value) in _SCALARS and (type(value) is not int or abs(value) < _HUGE)


def _is_any_array(value: object) -> bool:
    """Not what merely converts to one, as a DataFrame does, without its labels."""
    return is_array(value) or isinstance(value, np.generic) or hasattr(type(value), "__dlpack__")


def _name_for(key: object, position: int) -> str:
    """The part of a path for a dict's key of an unusual type."""
    with contextlib.suppress(CannotStore, ValueError):
        return f"{key.revive() if isinstance(key, StandIn) else key}"
    return f"#{position}"


def _starts_with_a_number(items: object) -> bool:
    """Whether it is a list, perhaps nested, that does."""
    first: Any = items if isinstance(items, list) else None
    for _ in range(MAX_DEPTH):
        if isinstance(first, list) and first:
            first = first[0]
    return isinstance(first, int | float | complex)


def _has_a_tensors_dtype(array: NDArray[Any] | np.generic) -> bool:
    try:
        name_of(array.dtype)
    except Error:
        return False
    return True


def _bytes_of(array: Any) -> NDArray[np.uint8]:
    if hasattr(type(array), "mask"):
        raise CannotStore(f"a masked array of {array.dtype}")
    data = np.asarray(array).tobytes()
    return np.frombuffer(data, np.uint8).reshape(*array.shape, array.dtype.itemsize)
