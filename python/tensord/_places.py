"""Where a module keeps its tensors, and which of them have memory in common."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class Place(NamedTuple):
    """An attribute of a module that holds a tensor. A tied tensor has several."""

    owner: torch.nn.Module
    name: str
    tensor: torch.Tensor
    kind: Literal["state", "non-persistent", "attribute"]


class Span(NamedTuple):
    """The bytes of a storage from a tensor's first element to its last."""

    begin: int
    end: int

    def overlaps(self, other: Span) -> bool:
        return self.begin < other.end and other.begin < self.end


def places_in(module: torch.nn.Module) -> dict[str, Place]:
    places = {}
    for path, part in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        attributes = vars(part)
        for name in attributes.keys() - _OF_EVERY_MODULE:
            if isinstance(attributes[name], torch.Tensor):
                places[prefix + name] = Place(part, name, attributes[name], "attribute")
        for name, tensor in (*part._parameters.items(), *part._buffers.items()):
            if tensor is not None:
                saved = name not in part._non_persistent_buffers_set
                places[prefix + name] = Place(
                    part, name, tensor, "state" if saved else "non-persistent"
                )
    return places


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its class leaves ops to PyTorch. A wrapper of other tensors does not."""
    kind = type(tensor)
    if kind in (torch.Tensor, torch.nn.Parameter):
        return True
    overrides = {"__torch_dispatch__", "__torch_function__"}
    known = (torch.Tensor, torch.nn.Parameter, *torch.Tensor.__mro__)
    return not any(overrides & vars(base).keys() for base in kind.__mro__ if base not in known)


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike an address, it also tells storages apart on the meta device."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def span_of(tensor: torch.Tensor) -> Span:
    first, width = int(tensor.storage_offset()), tensor.element_size()
    if tensor.is_contiguous():
        return Span(first * width, (first + tensor.numel()) * width)
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return Span(first * width, (first + reach + 1) * width)


def covers(whole: torch.Tensor, part: torch.Tensor) -> bool:
    """Of two tensors in one storage, whether each element of `part` is one of `whole`."""
    outer, inner = span_of(whole), span_of(part)
    return (
        outer.end - outer.begin == whole.nbytes
        and outer.begin <= inner.begin
        and inner.end <= outer.end
        and whole.dtype == part.dtype
        and (whole.is_conj(), whole.is_neg()) == (part.is_conj(), part.is_neg())
    )


def find_aliases(tensors: Iterable[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    """By a tensor's id, the other tensors whose spans overlap its own."""
    by_storage: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors:
        if is_ordinary(tensor) and is_strided(tensor):
            by_storage.setdefault(storage_id(tensor), []).append(tensor)
    aliases: dict[int, list[torch.Tensor]] = {}
    for group in by_storage.values():
        spans = [(span_of(tensor), tensor) for tensor in group] if len(group) > 1 else []
        for span, tensor in spans:
            aliases[id(tensor)] = [t for s, t in spans if t is not tensor and s.overlaps(span)]
    return aliases
