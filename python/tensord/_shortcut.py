"""load_into for the usual case, in a quarter of the time: there is nothing to run, or to undo."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module

from tensord._places import Place, is_strided, storage_id

# Batch normalisation's differs only for a state that lacks a key.
_PLAIN_LOADERS = (Module._load_from_state_dict, torch.nn.BatchNorm1d._load_from_state_dict)


def plan(
    module: Module, places: Mapping[str, Place], state: Mapping[str, object]
) -> list[tuple[Tensor, Tensor]] | None:
    """Each tensor with what it is to become, if the module and the state are simply alike.

    That is: the same keys, each the same view of its storage, and the storages pair off. Then every
    tie survives, and no new one is made.
    """
    if type(module).load_state_dict is not Module.load_state_dict:
        return None
    if not (state.keys() <= places.keys() and all(map(_loads_plainly, module.modules()))):
        return None
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    partners: dict[int, int | None] = {}  # For each of the module's storages, the bundle's.
    for key, (_, _, target, kind) in places.items():
        source, partner = state.get(key), None
        if type(target) not in (Tensor, torch.nn.Parameter) or not is_strided(target):
            return None
        if kind == "state" or target.is_meta:
            if kind == "attribute" or not (isinstance(source, Tensor) and _is_like(target, source)):
                return None
            if kind == "non-persistent":
                source = source.clone()  # A view would outlast this version.
            pairs[id(target)], partner = (target, source), storage_id(source)
        elif isinstance(source, Tensor) and (kind == "attribute" or source.device != target.device):
            return None
        if partners.setdefault(storage_id(target), partner) != partner:
            return None
    taken = [partner for partner in partners.values() if partner is not None]
    return list(pairs.values()) if pairs and len(set(taken)) == len(taken) else None


def _loads_plainly(part: Module) -> bool:
    return (
        getattr(part._load_from_state_dict, "__func__", None) in _PLAIN_LOADERS
        and type(part).set_extra_state is Module.set_extra_state
        and not (part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks)
    )


def _is_like(target: Tensor, source: Tensor) -> bool:
    return (
        is_strided(source)
        and (target.shape, target.stride()) == (source.shape, source.stride())
        and int(target.storage_offset()) == int(source.storage_offset())
        and (
            target.dtype == source.dtype
            or (target.is_floating_point() and source.is_floating_point())
        )
        and (target.is_meta or target.device == source.device)
        and (not (target.is_meta or target.is_inference()) or target._use_count() == 1)
    )
