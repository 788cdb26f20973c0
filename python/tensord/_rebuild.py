"""From a bundle's members and metadata back to the state, as _notes.py describes them."""

from __future__ import annotations

import contextlib
import json
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tensord import _composites, _kinds, _notes
from tensord._errors import Error, WrongType
from tensord._notes import Node

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

_ABSENT = object()
_SEQUENCES = {"list": list, "tuple": tuple}
_TENSORS = ("tensor", "member", "torch.nn.parameter.Parameter", "requires_grad")


class Leaves(Protocol):
    """A bundle's members, as views or as copies."""

    def keys(self) -> Mapping[str, Any]: ...  # Tensors, if arrays may be on a GPU.
    def tensor(self, key: str) -> torch.Tensor: ...
    def array(self, key: str) -> NDArray[Any]: ...


@contextlib.contextmanager
def _trusting_no_note() -> Iterator[None]:
    """The notes may come from a file."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise _notes.inconsistent(_notes.STATE, error) from None


class Builder:
    """Makes values of the notes' nodes.

    What the bundle lacks, since it was skipped or another program took it out of a file, is left
    out of its dict. What no node stands for goes into the root.
    """

    def __init__(self, leaves: Leaves, metadata: Mapping[str, str]) -> None:
        self._leaves = leaves
        self._metadata = metadata
        self._members = leaves.keys()
        self._composites = _notes.read(metadata, _notes.COMPOSITES)
        self._arrays = _notes.read(metadata, _notes.ARRAYS)
        self._skipped = _notes.read(metadata, _notes.SKIPPED)
        # Each key that a leaf could have, in order: the parts of one tensor count once.
        has_parts = self._composites or self._arrays
        self._unused = dict.fromkeys(
            map(self._whole_of, self._members) if has_parts else self._members
        )
        self._is_rest_numpy = False
        self._arrays_are_views = False

    def note(self) -> dict[str, Any]:
        return _notes.read(self._metadata, _notes.STATE)

    def state(self, arrays_are_views: bool = False) -> Any:
        """With `arrays_are_views`, a NumPy array that could only be a copy is refused."""
        self._arrays_are_views = arrays_are_views
        note = self.note()
        with _trusting_no_note():
            for key in note.get("buffers", ()):
                self._unused.pop(key, None)
            self._is_rest_numpy = note.get("rest") == "array"
            state = self.build(note.get("tree", ["dict", []]), "")
            if self._unused:
                raise ValueError(f"it has no place for the member {next(iter(self._unused))!r}")
            return state

    def tensors(self) -> dict[str, torch.Tensor]:
        """The members that nothing has been built of, with sparse and quantized tensors whole."""
        return {
            key if self._has(key) else f"{key}#bytes": self._tensor(key)
            for key in list(self._unused)
        }

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Every member, with arrays of strings, dates and records as such."""
        keys = (
            key if (whole := self._whole_of(key)) not in self._arrays else whole
            for key in self._members
        )
        with _trusting_no_note():
            return {key: self._array(key) for key in keys}

    def build(self, node: Node, prefix: str | None) -> Any:
        """`prefix` is the node's path and a dot, and None if it has no path."""
        if not isinstance(node, list):
            return node
        kind, *parts = node
        if kind in _kinds.KINDS:
            content = self.build(parts[0], prefix)
            return content if content is _ABSENT else self._join(kind, content, parts[1])
        if kind == "dict":
            return self._dict(parts[0], prefix)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self._items(parts[0], prefix))
        if kind == "hex":
            return bytes.fromhex(parts[0])
        assert prefix is not None
        return self._leaf(kind, prefix[:-1], *parts)

    def _join(self, kind: str, content: object, detail: Node) -> object:
        return _kinds.join(kind, content, self.build(detail, None))

    def _dict(self, entries: list[Node], prefix: str | None) -> dict[Any, Any]:
        result = {}
        for key, node, *name in entries:
            path = None if prefix is None else f"{prefix}{name[0] if name else key}"
            if not self.is_left_out(node, path):
                value = self.build(node, None if path is None else path + ".")
                if value is not _ABSENT:
                    result[self.build(key, None)] = value
        if prefix == "":
            kind = "array" if self._is_rest_numpy else "member"
            for key in list(self._unused):
                if key in result:
                    raise ValueError(f"it has another value for the member {key!r}")
                result[key] = self._leaf(kind, key)
        return result

    def _items(self, nodes: list[Node], prefix: str | None) -> Iterator[object]:
        for i, node in enumerate(nodes):
            path = None if prefix is None else f"{prefix}{i}"
            if not self.is_left_out(node, path):
                value = self.build(node, None if path is None else path + ".")
                if value is _ABSENT:  # The later items would silently move up.
                    raise ValueError(f"the bundle lacks {path!r}, which is in a list")
                yield value

    def is_left_out(self, node: Node, path: str | None) -> bool:
        if self._skipped and path is not None and _notes.is_skipped(path, self._skipped):
            return True
        return bool(node == ["skipped"])

    def _leaf(self, kind: str, key: str, detail: Node = None) -> object:
        if kind in ("text", "json"):
            if key not in self._metadata:
                return _ABSENT
            return self._metadata[key] if kind == "text" else json.loads(self._metadata[key])
        key += {"bytes": "#bytes", "long": "#json"}.get(kind, "")
        if self._unused.pop(key, _ABSENT) is _ABSENT:
            return _ABSENT
        if kind == "member":
            kind = "tensor" if key not in self._arrays and _has_torch() else "array"
        if kind == "tensor" or key in self._composites:
            return self._tensor(key)
        return self._from_array(kind, key, detail)

    def _from_array(self, kind: str, key: str, detail: Node) -> object:
        if kind == "array" and self._arrays_are_views:
            member = self._members[key if key in self._members else f"{key}#bytes"]
            if member.is_cuda:
                raise WrongType(
                    f"{key!r} is a NumPy array, which cannot be a view of {member.device}; call "
                    "state() for copies, or torch() for views"
                )
        array = self._array(key)
        match kind:
            case "array":
                return array
            case "item":
                return array[()]
            case "bytes":
                return array.tobytes()
            case "long":
                return _SEQUENCES[detail](json.loads(array.tobytes()))
            case "numbers":
                return _exact_unless_changed(self.build(detail, None), array)
        raise ValueError(f"there is no node {kind!r}")

    def _whole_of(self, member: str) -> str:
        whole, mark, part = member.rpartition("#")
        is_part = whole in self._composites or (part == "bytes" and whole in self._arrays)
        return whole if mark and is_part else member

    def _has(self, key: str) -> bool:
        return key in self._members or key in self._composites

    def _tensor(self, key: str) -> torch.Tensor:
        if key in self._members:
            return self._leaves.tensor(key)
        if key in self._arrays:
            return self._leaves.tensor(f"{key}#bytes")
        return _composites.put_together(
            self._composites[key], lambda part: self._leaves.tensor(f"{key}#{part}")
        )

    def _array(self, key: str) -> NDArray[Any]:
        if key in self._members:
            return self._leaves.array(key)
        data, dtype = self._leaves.array(f"{key}#bytes"), _kinds.dtype_of(self._arrays[key])
        if data.dtype != np.uint8 or data.shape[-1] != dtype.itemsize:
            raise ValueError(f"the bytes of {key!r} are not those of {dtype}")
        if data.size == 0:
            return np.zeros(data.shape[:-1], dtype)
        return np.ascontiguousarray(data).view(dtype).reshape(data.shape[:-1])


def _has_torch() -> bool:
    return sys.modules.get("torch") is not None or find_spec("torch") is not None


def _exact_unless_changed(exact: Any, array: NDArray[Any]) -> object:
    """A member has fewer digits than the list that it was made of, but may have been written."""
    with np.errstate(all="ignore"):
        is_same = np.array_equal(np.array(exact).astype(array.dtype), array, equal_nan=True)
    return exact if is_same else array.tolist()


class ModuleState(OrderedDict[str, Any]):
    """A bundle as one flat state dict: its tensors, and the other entries that modules had.

    `optional` has the keys that a module need not take.
    """

    _metadata: OrderedDict[str, Any]
    optional: set[str]

    @classmethod
    def of(cls, builder: Builder) -> ModuleState:
        state, note = cls(), builder.note()
        with _trusting_no_note():
            state._metadata, state.optional = OrderedDict(), set(note.get("buffers", ()))
            others = dict(state._find_others(builder, note.get("tree"), ""))
        tensors = builder.tensors().items()
        state.update((k, tensor) for k, tensor in tensors if not k.endswith(("#bytes", "#json")))
        state.update(others)
        return state

    def _find_others(self, builder: Builder, node: Node, prefix: str) -> Iterator[tuple[str, Any]]:
        """Outside a state dict, a value that is no tensor is nothing to a module."""
        is_module, versions = _kind(node) == "module", None
        if _kind(node) in _kinds.KINDS:
            if is_module or _kind(node) == "collections.OrderedDict":
                versions = (builder.build(node[2], None) or {}).get("_metadata")
            node = node[1]
        for path, version in (versions or {}).items():
            self._metadata[f"{prefix}{path}".removesuffix(".")] = version
        for part, child in _children(node):
            key = f"{prefix}{part}"
            is_for_a_module = is_module or key.rpartition(".")[2] == "_extra_state"
            if _kind(child) in _TENSORS or builder.is_left_out(child, key):
                continue
            if not is_for_a_module and _kind(child) in ("array", "item", "numbers", "big-endian"):
                continue
            if not is_for_a_module and versions is None:
                yield from self._find_others(builder, child, key + ".")
            elif (value := builder.build(child, key + ".")) is not _ABSENT:
                if not is_for_a_module and _kind(child) in (None, "text", "json"):
                    self.optional.add(key)  # Such as an epoch that was added to a state dict.
                yield key, value


def _kind(node: Node) -> str | None:
    return node[0] if isinstance(node, list) else None


def _children(node: Node) -> Iterator[tuple[object, Node]]:
    if _kind(node) == "dict":
        yield from ((name[0] if name else key, child) for key, child, *name in node[1])
    elif _kind(node) in _SEQUENCES:
        yield from enumerate(node[1])
