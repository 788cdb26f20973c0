"""The index of a distributed checkpoint: all that a step has besides its tensors.

A step is a bundle with one member for each tensor, whole and under its own key, and the uint8
member KEY, which holds:

    u64     the length of the text, little-endian
    u64     the length of the values
    text    JSON, as encode() shows
    values  the byte items that the planner made of whatever is not a tensor, end to end
    zeros   since the member is allocated before those are known
"""

from __future__ import annotations

import dataclasses
import json
import struct
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from tensord._bundle import Bundle
from tensord._errors import InvalidArgument, Unsupported

KEY = "tensord.checkpoint"
_FORMAT = 1
_HEADER = struct.Struct("<QQ")
# A tensor's properties besides its dtype. An older PyTorch lacks some.
_PROPERTIES = {"requires_grad", "pin_memory", "strides"} & {
    field.name for field in dataclasses.fields(TensorProperties)
}


def encode(metadata: Metadata, values: Mapping[str, bytes]) -> NDArray[np.uint8]:
    """The index of a new step."""
    entries = metadata.state_dict_metadata.items()
    content = {
        "format": _FORMAT,
        "step_id": str(uuid.uuid4()),
        "layout": {
            "entries": [[key, _encode_entry(entry)] for key, entry in entries],
            "planner_data": _to_json(metadata.planner_data),
        },
        "value_sizes": [[key, len(value)] for key, value in values.items()],
    }
    text = json.dumps(content, separators=(",", ":"), sort_keys=True).encode()
    header = _HEADER.pack(len(text), sum(map(len, values.values())))
    return np.frombuffer(b"".join([header, text, *values.values()]), np.uint8)


def used_bytes(step: Bundle) -> int:
    """How much of its member the index fills, or 0 if the bundle has none."""
    if KEY not in step or step[KEY].nbytes < _HEADER.size:
        return 0
    return _HEADER.size + sum(_HEADER.unpack(step[KEY].numpy()[: _HEADER.size].tobytes()))


class Index:
    """That of a saved step, which it holds as `bundle`.

    `step_id` is the same in every copy of the step. Steps with the same `layout` have the same
    metadata.
    """

    def __init__(self, bundle: Bundle) -> None:
        if not used_bytes(bundle):
            raise InvalidArgument(
                "it is a bundle that StorageWriter did not save; read it with store.bundle()"
            )
        self.bundle = bundle
        data = bundle[KEY].numpy()
        start: int = _HEADER.size + _HEADER.unpack(data[: _HEADER.size].tobytes())[0]
        content = json.loads(data[_HEADER.size : start].tobytes())
        if content["format"] != _FORMAT:
            raise Unsupported(
                f"it has format {content['format']}, and this tensord reads {_FORMAT}; upgrade it"
            )
        self.step_id: str = content["step_id"]
        self.layout: dict[str, Any] = content["layout"]
        self.values: dict[str, NDArray[np.uint8]] = {}
        for key, size in content["value_sizes"]:
            self.values[key] = data[start : start + size]
            start += size

    def metadata(self) -> Metadata:
        entries = {key: _decode_entry(entry) for key, entry in self.layout["entries"]}
        return Metadata(
            entries,
            planner_data=_from_json(self.layout["planner_data"]),
            storage_meta=StorageMeta(checkpoint_id=self.bundle.name, save_id=self.step_id),
        )


def _encode_entry(entry: TensorStorageMetadata | BytesStorageMetadata) -> object:
    if not isinstance(entry, TensorStorageMetadata):
        return None
    return {
        "dtype": str(entry.properties.dtype).removeprefix("torch."),
        "size": entry.size,
        "chunks": [[chunk.offsets, chunk.sizes] for chunk in entry.chunks],
        **{name: _to_json(getattr(entry.properties, name)) for name in _PROPERTIES},
    }


def _decode_entry(entry: Any) -> TensorStorageMetadata | BytesStorageMetadata:
    if entry is None:
        return BytesStorageMetadata()
    properties = {name: _from_json(entry[name]) for name in _PROPERTIES & entry.keys()}
    return TensorStorageMetadata(
        TensorProperties(getattr(torch, entry["dtype"]), **properties),
        torch.Size(entry["size"]),
        [ChunkStorageMetadata(*map(torch.Size, chunk)) for chunk in entry["chunks"]],
    )


def _to_json(value: object) -> object:
    """Tuples stay apart from lists, and a dict keeps its order and the types of its keys."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_to_json(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_to_json(key), _to_json(item)] for key, item in value.items()]}
    raise Unsupported(
        f"the planner's data has a {type(value).__name__}, which would have to be pickled; make it "
        "of dicts, lists, tuples, numbers and strings"
    )


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    return (
        tuple(_from_json(value["tuple"])) if "tuple" in value else dict(_from_json(value["dict"]))
    )
