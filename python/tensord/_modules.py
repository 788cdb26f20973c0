"""Bundle.load_into: a module's own load_state_dict, without the copies, and all or nothing."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.modules.module import Module, _IncompatibleKeys

from tensord import _shortcut
from tensord._binding import Binder, rebind
from tensord._errors import InvalidArgument, WrongType
from tensord._places import Place, find_aliases, is_ordinary, places_in
from tensord._rebuild import ModuleState
from tensord._undo import Undo


def load_into(
    module: Module, read_state: Callable[[], ModuleState], strict: bool, prefix: str, writable: bool
) -> _IncompatibleKeys:
    if not isinstance(module, Module):
        raise WrongType(f"load_into takes a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(prefix, str):
        raise WrongType(f"the prefix must be a str, not {type(prefix).__name__}")
    with torch.inference_mode(False):  # Views that were made in it could never be trained.
        state, places = _part_of(read_state(), prefix), places_in(module)
        _add_tied_keys(state, places)
        if pairs := _shortcut.plan(module, places, state):
            result, changed = _IncompatibleKeys([], []), [target for target, _ in pairs]
            _rebind_all(pairs)
        else:
            with Undo(module, (place.tensor for place in places.values())) as undo:
                binder = Binder(places, state, writable, undo)
                result = _load_with(binder, module, places, state, strict)
                changed = list(binder.bound.values())
        for tensor in changed:
            # A backward pass that saved the old values now raises, as after any copy_.
            torch.autograd.graph.increment_version(tensor)
    return result


def _part_of(whole: ModuleState, prefix: str) -> ModuleState:
    """What starts with the prefix, without it."""
    if not prefix:
        return whole
    cut = len(prefix)
    part = ModuleState((key[cut:], value) for key, value in whole.items() if key.startswith(prefix))
    if not part:
        starts = [*dict.fromkeys("".join(key.partition(".")[:2]) for key in whole)]
        known = ", ".join(map(repr, starts[:5])) + ", ..." * (len(starts) > 5)
        raise InvalidArgument(
            f"load_into changed nothing, because no key starts with {prefix!r}; "
            + (f"they start with {known}" if starts else "the bundle has none")
        )
    if any(key.startswith(".") for key in part):
        raise InvalidArgument(
            f"load_into changed nothing, because the prefix {prefix!r} lacks its dot; "
            f"use {prefix + '.'!r}"
        )
    part.optional = {key[cut:] for key in whole.optional if key.startswith(prefix)}
    # Each submodule's version is under its path, which has no dot at its end.
    part._metadata = OrderedDict(
        (path[cut:], version)
        for path, version in whole._metadata.items()
        if f"{path}.".startswith(prefix)
    )
    return part


def _rebind_all(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    done: list[Callable[[], None]] = []
    try:
        for target, view in pairs:
            rebind(target, view, done.append)
    except BaseException:  # Such as Ctrl-C.
        for take_back in reversed(done):
            take_back()
        raise


def _load_with(
    binder: Binder, module: Module, places: dict[str, Place], state: ModuleState, strict: bool
) -> _IncompatibleKeys:
    non_persistent = {
        key: state.pop(key)
        for key, place in places.items()
        if place.kind == "non-persistent" and isinstance(state.get(key), torch.Tensor)
    }
    result: _IncompatibleKeys = _run_own_loading(module, state, strict, places, binder)
    for key, source in non_persistent.items():
        binder.fill_non_persistent(key, places[key].tensor, source)
    if result is not None:  # An override of load_state_dict may return nothing.
        _check_keys(result, state, strict, binder)
    binder.problems["left on the meta device"] = [
        key for key, place in places_in(module).items() if place.tensor.is_meta
    ]
    _raise_for(binder.problems)
    return result


def _add_tied_keys(state: ModuleState, places: dict[str, Place]) -> None:
    """Files leave out all but one key of a tied weight. Two objects that are one view are tied."""
    absent = [key for key, place in places.items() if place.kind == "state" and key not in state]
    if not absent:
        return
    given = {
        id(place.tensor): state[key]
        for key, place in reversed(places.items())
        if isinstance(state.get(key), torch.Tensor)
    }
    aliases = find_aliases({id(place.tensor): place.tensor for place in places.values()}.values())
    for key in absent:
        tensor = places[key].tensor
        same = (t for t in aliases.get(id(tensor), ()) if _view_of(t) == _view_of(tensor))
        source = next((given[id(t)] for t in (tensor, *same) if id(t) in given), None)
        if source is not None:
            state[key] = source.detach()


def _view_of(tensor: torch.Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _run_own_loading(
    module: Module, state: ModuleState, strict: bool, places: dict[str, Place], binder: Binder
) -> Any:
    # We check the keys ourselves, unless an override may keep them from us.
    leave_it_strict = strict and type(module).load_state_dict is not Module.load_state_dict
    try:
        with binder:
            if leave_it_strict:
                return module.load_state_dict(state)
            return module.load_state_dict(state, strict=False)
    except Exception as error:
        for key, place in places.items():
            target, source = place.tensor, state.get(key)
            if not (isinstance(source, torch.Tensor) and is_ordinary(target)):
                continue
            if source.shape != target.shape:
                binder.report_shape(key, target, source)
        _raise_for(binder.problems)
        raise InvalidArgument(
            f"load_into changed nothing, because the module's own loading raised {error!r}"
        ) from error


def _check_keys(
    result: _IncompatibleKeys, state: ModuleState, strict: bool, binder: Binder
) -> None:
    missing, unexpected = result.missing_keys, result.unexpected_keys
    none_match = len(unexpected) >= len(state) and not binder.has_taken_a_member
    unexpected[:] = [key for key in unexpected if key not in state.optional]
    if strict or none_match:
        binder.problems["missing"], binder.problems["unexpected"] = missing, unexpected


def _raise_for(problems: Mapping[str, list[str]]) -> None:
    lists = [
        f"{kind}: {', '.join(keys[:5])}{', ...' * (len(keys) > 5)}"
        for kind, keys in problems.items()
        if keys
    ]
    if lists:
        raise InvalidArgument(
            "load_into changed nothing, because of keys that are " + "; ".join(lists)
        )
