"""States as free-form messages, which have a bundle's members, metadata and notes.

_state.py takes a state apart and _rebuild.py puts it together. That costs several times as much as
sending a small message. So for a flat dict, the note that they make and read is kept, and serves
each later dict of the same keys and types.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensord import _composites, _imports, _notes
from tensord._leaves import array_over, tensor_over
from tensord._rebuild import Builder
from tensord._state import Flattened

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from tensord._native import Message

    Parts = tuple[dict[str, object], dict[str, str]]  # Members and metadata.
    # A member's dtype, shape, strides and offset, and where its storage starts and ends.
    Place = tuple[str, tuple[int, ...], tuple[int, ...], int, int, int]

# The limits of a dict whose note is kept.
_MOST_KEYS = 64
_MOST_CHARACTERS = 1 << 14  # In one string, or in the note.
_MOST_NOTES = 256

_notes_by_form: dict[tuple[object, ...], str] = {}


def pack(state: object, skip: list[str]) -> Parts:
    flat = _split_flat(state) if type(state) is dict and not skip else None
    if flat is None:
        return _flatten(state, skip)
    form, members, metadata = flat
    if (note := _notes_by_form.get(form)) is not None:
        metadata[_notes.STATE] = note
        return members, metadata
    all_members, all_metadata = _flatten(state, skip)
    note = all_metadata[_notes.STATE]
    are_same = all_members.keys() == members.keys() and all(
        all_members[key] is value for key, value in members.items()
    )
    # A value that is not beside the note is inside it, so such a note serves no other dict.
    beside_note = {key: text for key, text in all_metadata.items() if key != _notes.STATE}
    if are_same and beside_note == metadata:
        if len(_notes_by_form) >= _MOST_NOTES:
            _notes_by_form.clear()
        _notes_by_form[form] = note
    return all_members, all_metadata


def _flatten(state: object, skip: list[str]) -> Parts:
    flat = Flattened(state, skip=skip)
    flat.metadata.setdefault(_notes.STATE, "{}")  # Only C++ sends a message without a note.
    return flat.tensors, flat.metadata


def _split_flat(
    state: dict[Any, Any],
) -> tuple[tuple[object, ...], dict[str, object], dict[str, str]] | None:
    """All that its note depends on, its members and its metadata. None unless it is that simple."""
    if len(state) > _MOST_KEYS:
        return None
    form: list[object] = []
    members, metadata = {}, {}
    for key, value in state.items():
        kind = type(value)
        if type(key) is not str:
            return None
        if kind is np.ndarray:
            members[key] = value
            form.append(value.dtype)
        elif kind is str:
            if len(value) > _MOST_CHARACTERS or not (value.isascii() or _is_unicode(value)):
                return None
            metadata[key] = value
        elif kind is int and -(2**64) < value < 2**64:
            metadata[key] = str(value)
        elif kind is float or kind is bool or value is None:
            metadata[key] = json.dumps(value)
        elif _is_usual_torch_tensor(value):
            members[key] = value
        else:
            return None
        form += key, kind
    return tuple(form), members, metadata


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _is_usual_torch_tensor(value: Any) -> bool:
    is_exact = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
    return is_exact and not value.requires_grad and not _composites.is_composite(value)


class _Leaves:
    """A message's members, over its bytes or a copy of them."""

    def __init__(self, message: Message, copy: bool) -> None:
        self._message = message
        self._bytes, self.arrays, self.metadata = message._open(copy)
        self._places: dict[str, Place] = {}
        self._storages: dict[tuple[int, int], torch.UntypedStorage] = {}
        self._writable: NDArray[np.uint8] | None = None

    def keys(self) -> Mapping[str, Any]:
        return self.arrays

    def text(self, key: str) -> str:
        return self.metadata[key]

    def json(self, key: str) -> object:
        return json.loads(self.metadata[key])

    def array(self, key: str) -> NDArray[Any]:
        if (array := self.arrays[key]) is not None:
            return array
        dtype, shape, strides, offset, start, end = self._place_of(key)
        return array_over(self._bytes[start:end], dtype, shape, strides, offset)

    def tensor(self, key: str) -> torch.Tensor:
        _imports.require_torch("a torch tensor")
        import torch

        dtype, shape, strides, offset, start, end = self._place_of(key)
        if (start, end) not in self._storages or start == end:
            data = self._writable_bytes()[start:end]
            whole = torch.from_numpy(data) if data.size else torch.empty(0, device="cpu")
            self._storages[start, end] = whole.untyped_storage()
        return tensor_over(self._storages[start, end], key, dtype, shape, strides, offset)

    def _place_of(self, key: str) -> Place:
        self._places = self._places or self._message._places()
        return self._places[key]

    def _writable_bytes(self) -> NDArray[np.uint8]:
        """PyTorch has no read-only tensors, so a subscriber's are copy-on-write."""
        if self._bytes.flags.writeable:
            return self._bytes
        if self._writable is None:
            self._writable = np.asarray(memoryview(self._message._tensor()._writable_export()))
        return self._writable


def unpack(message: Message, copy: bool) -> Any:
    leaves = _Leaves(message, copy)
    members, metadata = leaves.arrays, leaves.metadata
    note = metadata.get(_notes.STATE)
    if note is None:
        return metadata | {key: leaves.array(key) for key in members}
    is_small = len(note) <= _MOST_CHARACTERS and len(members) <= _MOST_KEYS
    entries = _flat_entries(note, tuple(members), tuple(metadata)) if is_small else None
    if entries is None:
        return Builder(leaves, metadata).state()
    return {key: read(leaves, key) for key, read in entries}


_Reader = Callable[[_Leaves, str], object]
_READERS: dict[str, _Reader] = {
    "array": _Leaves.array,
    "tensor": _Leaves.tensor,
    "text": _Leaves.text,
    "json": _Leaves.json,
}


@functools.lru_cache(maxsize=_MOST_NOTES)
def _flat_entries(
    note: str, members: tuple[str, ...], metadata: tuple[str, ...]
) -> list[tuple[str, _Reader]] | None:
    """How to read each value, if the note is that of a flat dict of just those keys."""
    match _notes.read({_notes.STATE: note}, _notes.STATE):
        case {"rest": "array" | "tensor" as kind, **others} if not others:
            kinds = dict.fromkeys(members, kind)
        case {"tree": ["dict", list(entries)], **others} if not others:
            kinds = {}
            for entry in entries:
                match entry:
                    case [str(key), [str(kind)]] if kind in _READERS:
                        kinds[key] = kind
                    case _:
                        return None
        case _:
            return None
    arrays = {key for key, kind in kinds.items() if kind in ("array", "tensor")}
    if arrays != set(members) or set(metadata) != kinds.keys() - arrays | {_notes.STATE}:
        return None
    return [(key, _READERS[kind]) for key, kind in kinds.items()]
