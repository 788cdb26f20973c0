"""From modules and nested dicts to a bundle's flat tensors and text, and back."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tensord._arrays import is_array, is_module, is_torch, tensors_of
from tensord._errors import InvalidArgument, Unsupported, WrongType

if TYPE_CHECKING:
    import torch

# The metadata that says which members are the parts of a sparse or quantized tensor. It is JSON:
# {key: {"kind": ..., ...}}, and the parts are the members KEY#PART.
COMPOSITES = "tensord.composites"
MAX_DEPTH = 32
MAX_ENTRIES = 1_000_000


class Flattened:
    """The tensors in a module or in nested dicts and lists, under keys joined with dots.

    Numbers and strings become metadata. Anything else is skipped, with a warning that names it.
    """

    def __init__(self, state: object, lists_are_tensors: bool = True) -> None:
        self._lists_are_tensors = lists_are_tensors
        self.tensors: dict[str, object] = {}
        self.metadata: dict[str, str] = {}
        self._composites: dict[str, dict[str, Any]] = {}
        self._entries = 0
        if not (is_module(state) or isinstance(state, Mapping | list | tuple)):
            raise WrongType(f"expected a dict of tensors or a module, not {type(state).__name__}")
        self._add_all("", state, 0)
        if self._composites:
            self.metadata[COMPOSITES] = json.dumps(self._composites)

    def _add_all(self, prefix: str, state: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InvalidArgument(f"{prefix[:80]!r} nests more than {MAX_DEPTH} deep")
        if is_module(state):
            state = _state_with_buffers(state)
        for part, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            key = f"{prefix}{part}"
            self._entries += 1
            if self._entries > MAX_ENTRIES:
                raise InvalidArgument(f"there are more than {MAX_ENTRIES} entries")
            if is_torch(value) and (value.is_quantized or str(value.layout) != "torch.strided"):
                parts, self._composites[key] = _take_apart(value)
                for name, tensor in parts.items():
                    self._put(self.tensors, f"{key}#{name}", tensor)
            elif is_array(value):
                self._put(self.tensors, key, value)
            elif isinstance(value, str):
                self._put(self.metadata, key, value)
            elif value is None or isinstance(value, int | float):
                self._put(self.metadata, key, json.dumps(value))
            elif self._lists_are_tensors and depth == 0 and _is_numbers(value):
                self._put(self.tensors, key, value)
            elif is_module(value) or isinstance(value, Mapping | list | tuple):
                self._add_all(key + ".", value, depth + 1)
            else:
                message = f"skipped {key!r}: a {type(value).__name__} is not a tensor"
                warnings.warn(message, stacklevel=4 + depth)

    @staticmethod
    def _put(entries: dict[str, Any], key: str, value: object) -> None:
        if key in entries:
            raise InvalidArgument(f"two entries have the key {key!r}")
        entries[key] = value


def _is_numbers(items: object) -> bool:
    """Whether it is a list, perhaps nested, that starts with a number."""
    first: Any = items if isinstance(items, list) else None
    for _ in range(MAX_DEPTH):
        if isinstance(first, list) and first:
            first = first[0]
    return isinstance(first, int | float | complex)


def _state_with_buffers(module: torch.nn.Module) -> dict[str, Any]:
    saved = module.state_dict(keep_vars=True)
    return saved | {key: tensor for key, tensor in tensors_of(module) if key not in saved}


def _take_apart(tensor: torch.Tensor) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    import torch

    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        note = {"kind": "coo", "shape": list(tensor.shape), "coalesced": tensor.is_coalesced()}
        return {"indices": tensor._indices(), "values": tensor._values()}, note
    if tensor.layout == torch.sparse_csr:
        parts = {"rows": tensor.crow_indices(), "columns": tensor.col_indices()}
        return {**parts, "values": tensor.values()}, {"kind": "csr", "shape": list(tensor.shape)}
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        what = tensor.dtype if tensor.is_quantized else tensor.layout
        raise Unsupported(f"tensord cannot store a tensor of {what}")
    note = {"kind": "quantized", "dtype": str(tensor.dtype).removeprefix("torch.")}
    parts = {"values": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        return parts, {**note, "scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    parts["scales"] = tensor.q_per_channel_scales()
    parts["zero_points"] = tensor.q_per_channel_zero_points()
    return parts, {**note, "axis": tensor.q_per_channel_axis()}


def _put_together(note: dict[str, Any], part: Callable[[str], torch.Tensor]) -> torch.Tensor:
    import torch

    values = part("values")
    # The indices may come from a file, and PyTorch would follow bad ones out of bounds.
    if note["kind"] == "coo":
        return torch.sparse_coo_tensor(
            part("indices"),
            values,
            note["shape"],
            is_coalesced=note["coalesced"],
            check_invariants=True,
        )
    if note["kind"] == "csr":
        return torch.sparse_csr_tensor(
            part("rows"), part("columns"), values, note["shape"], check_invariants=True
        )
    dtype = {"qint8": torch.qint8, "quint8": torch.quint8, "qint32": torch.qint32}[note["dtype"]]
    if "axis" in note:
        result = torch._empty_per_channel_affine_quantized(
            values.shape,
            scales=part("scales"),
            zero_points=part("zero_points"),
            axis=note["axis"],
            dtype=dtype,
            device=values.device,
        )
    else:
        result = torch._empty_affine_quantized(
            [0],
            scale=note["scale"],
            zero_point=note["zero_point"],
            dtype=dtype,
            device=values.device,
        )
    if result.element_size() != values.element_size():
        raise ValueError("its values are of the wrong size")
    return result.set_(
        values.untyped_storage(), values.storage_offset(), values.shape, values.stride()
    )


def restore(tensors: dict[str, torch.Tensor], composites: str | None) -> dict[str, torch.Tensor]:
    """The same with each sparse or quantized tensor in place of its parts, with no copy."""
    if composites is None:
        return tensors
    result = {}
    try:
        notes = json.loads(composites)
        for key, tensor in tensors.items():
            whole = key.rpartition("#")[0]
            if "#" not in key or whole not in notes:
                result[key] = tensor
            elif whole not in result:
                parts = {
                    k.rpartition("#")[2]: t for k, t in tensors.items() if k.startswith(whole + "#")
                }
                result[whole] = _put_together(notes[whole], parts.__getitem__)
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InvalidArgument(f"a sparse or quantized member is inconsistent: {error}") from None
    return result
