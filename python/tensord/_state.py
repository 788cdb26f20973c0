"""From modules and nested dicts to a bundle's flat tensors and text, and back."""

from __future__ import annotations

import json
import sys
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensord._arrays import is_array, is_module, is_torch
from tensord._errors import InvalidArgument, Unsupported, WrongType

if TYPE_CHECKING:
    import torch

# The metadata that says which members are the parts of a sparse or quantized tensor. It is JSON:
# {key: {"kind": ..., ...}}, and the parts are the members KEY#PART.
COMPOSITES = "tensord.composites"
# The metadata with what else load_state_dict needs. It is JSON, with any of:
#   "versions": a state dict's `_metadata`, by the module's key
#   "values": the entries that are not tensors, each as a JSON scalar or as [kind, content]
#   "optional": the keys that a module need not take
MODULES = "tensord.modules"
MAX_DEPTH = 32
MAX_ENTRIES = 1_000_000

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


class Flattened:
    """The tensors in a module or in nested dicts and lists, under keys joined with dots.

    Numbers and strings become metadata. Anything else is skipped, with a warning that names it.
    But a module's state is kept exactly, or refused.
    """

    def __init__(self, state: object, lists_are_tensors: bool = True) -> None:
        self._lists_are_tensors = lists_are_tensors
        self.tensors: dict[str, object] = {}
        self.metadata: dict[str, str] = {}
        self._composites: dict[str, dict[str, Any]] = {}
        self._versions: dict[str, object] = {}
        self._values: dict[str, object] = {}
        self._optional: list[str] = []
        self._entries = 0
        if not (is_module(state) or isinstance(state, Mapping | list | tuple)):
            raise WrongType(f"expected a dict of tensors or a module, not {type(state).__name__}")
        self._add_all("", state, 0)
        if self._composites:
            self.metadata[COMPOSITES] = json.dumps(self._composites)
        notes = {"versions": self._versions, "values": self._values, "optional": self._optional}
        if notes := {name: note for name, note in notes.items() if note}:
            self.metadata[MODULES] = json.dumps(notes, separators=(",", ":"))

    def _add_all(self, prefix: str, state: Any, depth: int) -> None:
        is_modules_own = is_module(state)
        if is_modules_own:
            state = self._state_with_buffers(prefix, state)
        versions = vars(state).get("_metadata") if isinstance(state, OrderedDict) else None
        if versions is not None:
            self._add_versions(prefix, versions)
        for part, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            key = f"{prefix}{part}"
            self._count(key, depth)
            is_for_a_module = is_modules_own or key.rpartition(".")[2] == "_extra_state"
            if is_for_a_module and not is_torch(value):
                self._values[key] = self._add_exactly(key, value, depth)
            elif is_array(value):
                self._add_array(key, value)
            elif self._lists_are_tensors and depth == 0 and _is_numbers(value):
                self._put(self.tensors, key, value)
            elif versions is not None:  # A state dict, to which the epoch may have been added.
                self._values[key] = self._add_exactly(key, value, depth)
                if type(value) in _SCALARS:
                    self._optional.append(key)
            elif isinstance(value, _SCALARS):
                self._add_scalar(key, value)
            elif is_module(value) or isinstance(value, Mapping | list | tuple):
                self._add_all(key + ".", value, depth + 1)
            else:
                message = f"skipped {key!r}: a {type(value).__name__} is not a tensor"
                warnings.warn(message, stacklevel=4 + depth)

    def _count(self, key: str, depth: int) -> None:
        self._entries += 1
        if depth > MAX_DEPTH:
            raise InvalidArgument(f"{key[:80]!r} nests more than {MAX_DEPTH} deep")
        if self._entries > MAX_ENTRIES:
            raise InvalidArgument(f"there are more than {MAX_ENTRIES} entries")

    def _add_array(self, key: str, value: object) -> None:
        if is_torch(value) and _is_lazy(value):
            raise InvalidArgument(f"{key!r} is lazy, and has no values until the module has run")
        if is_torch(value) and (value.is_quantized or str(value.layout) != "torch.strided"):
            parts, self._composites[key] = _take_apart(value)
            for name, tensor in parts.items():
                self._put(self.tensors, f"{key}#{name}", tensor)
        else:
            self._put(self.tensors, key, value)

    def _add_scalar(self, key: str, value: object) -> None:
        self._put(self.metadata, key, value if isinstance(value, str) else json.dumps(value))

    def _add_exactly(self, key: str, value: Any, depth: int) -> object:
        """Adds what is in the value, and returns the note from which _rebuild() makes it again."""
        kind, name = type(value), type(value).__name__

        def add(part: object, item: object) -> object:
            self._count(key, depth + 1)
            return self._add_exactly(f"{key}.{part}", item, depth + 1)

        if kind in _SCALARS:
            self._add_scalar(key, value)
            return value
        if is_torch(value) or kind is np.ndarray or isinstance(value, np.number | np.bool_):
            self._add_array(key, value)
            return ["tensor" if is_torch(value) else "array" if kind is np.ndarray else "item", key]
        if kind in _SEQUENCES.values():
            return [name, [add(i, item) for i, item in enumerate(value)]]
        if kind in _MAPPINGS.values() and all(type(part) in _SCALARS for part in value):
            return [name, [[part, add(part, item)] for part, item in value.items()]]
        if kind is bytes:
            return [name, value.hex()]
        if kind.__module__ == "torch" and name in ("dtype", "Size"):
            return [name, str(value) if name == "dtype" else list(value)]
        raise Unsupported(
            f"{key!r} is a {name}, which tensord cannot store, and the module would load without "
            "it; publish a dict of the other entries"
        )

    def _add_versions(self, prefix: str, versions: dict[str, dict[str, Any]]) -> None:
        try:
            for path, note in json.loads(json.dumps(versions)).items():
                note.pop("assign_to_params_buffers", None)  # From a load with assign=True.
                if note and note != {"version": 1}:  # Modules take no version for the first.
                    self._versions[f"{prefix}{path}".removesuffix(".")] = note
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise Unsupported(f"tensord cannot store the state dict's _metadata: {error}") from None

    def _state_with_buffers(self, prefix: str, module: torch.nn.Module) -> dict[str, Any]:
        state = module.state_dict(keep_vars=True)
        for path, part in module.named_modules(remove_duplicate=False):
            for name, buffer in part._buffers.items():
                key = f"{path}.{name}".removeprefix(".")
                is_left_out = name in part._non_persistent_buffers_set and key not in state
                if is_left_out and buffer is not None:
                    state[key] = buffer
                    self._optional.append(prefix + key)
        return state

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


def _is_lazy(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, sys.modules["torch.nn.parameter"].UninitializedTensorMixin)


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


class ModuleState(OrderedDict[str, Any]):
    """The state dict that a bundle was published from, given its torch() and its MODULES note."""

    def __init__(self, tensors: Mapping[str, torch.Tensor] | None = None, note: str = "{}") -> None:
        super().__init__(tensors or {})
        try:
            notes = json.loads(note)
            self.update({key: self._rebuild(item) for key, item in notes.get("values", {}).items()})
            self._metadata = OrderedDict(notes.get("versions", {}))
            self.optional = set(notes.get("optional", ()))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InvalidArgument(f"the metadata {MODULES!r} is inconsistent: {error!r}") from None

    def _rebuild(self, note: Any) -> object:
        """The value for a note of _add_exactly(). It takes the members that are part of it."""
        import torch

        if not isinstance(note, list):
            return note
        kind, content = note
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self._rebuild, content))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({part: self._rebuild(item) for part, item in content})
        makers: dict[str, Callable[[Any], object]] = {
            "tensor": self.pop,
            "array": lambda key: self.pop(key).cpu().numpy(),
            "item": lambda key: self.pop(key).cpu().numpy()[()],
            "bytes": bytes.fromhex,
            "Size": torch.Size,
            "dtype": lambda name: {
                str(d): d for d in vars(torch).values() if type(d) is torch.dtype
            }[name],
        }
        return makers[kind](content)
