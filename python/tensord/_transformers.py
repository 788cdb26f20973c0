"""Running transformers' own from_pretrained, with its reading of the weights replaced.

Every process runs the class's own method. That finds the files, builds the model on the meta device
and calls `_load_pretrained_model`, and afterwards ties weights, computes buffers and initialises
what the files lack. Only that one call is replaced: one process runs it and publishes the tensors
that it set, and all of them set views of those. So nothing but tensors and lists of keys comes from
the store, and no architecture needs to be known.

Importing this wraps two of transformers' functions, which outside run_sharing() do as before.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import json
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel, core_model_loading
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.utils.loading_report import LoadStateDictInfo

from tensord import _conversion_table, _model_keys, _native
from tensord._bundle import Bundle, StagedBundle
from tensord._errors import AlreadyExists, Conflict, Error, NotFound, OutOfMemory, Unsupported
from tensord._places import Place, is_ordinary, is_strided, places_in, storage_id
from tensord._regions import Cast, Packing, unpack
from tensord._store import Store

_ATTEMPTS = 3
_NOTE = "tensord.pretrained"  # The bundle's metadata that has the rest of the loading's outcome.
_OWN_METHOD = "load it with the class's own method"

_their_load: Any = PreTrainedModel._load_pretrained_model
_their_read: Any = core_model_loading.spawn_materialize

# While transformers builds a model it changes process-wide settings, such as the default dtype. So
# calls take turns, and a fork waits for the one that is under way. The fork must do so before it
# takes any lock that loading needs, which it does since those were registered by earlier imports.
_turn = threading.RLock()
os.register_at_fork(
    before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release
)


@dataclass
class _Call:
    store: Store
    models: list[torch.nn.Module] = field(default_factory=list)  # Those that have got views.
    # While this process is the loader: each cast that was put off, by the storage of its stand-in.
    casts: dict[int, tuple[torch.Tensor, Cast]] | None = None


class _StartOver(Conflict):
    """Nothing was cached, and the whole call may succeed if it is made again."""


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


def run_sharing(load: Callable[[], object], store: Store) -> object:
    """load(), with the weights of every model of transformers that it loads in the store."""

    def attempt() -> object:
        _call.set(call := _Call(store))
        result = load()
        _check_shared(call.models)
        return result

    with _turn:
        _conversion_table.build()
        for _ in range(_ATTEMPTS):
            try:
                return contextvars.copy_context().run(attempt)
            except _StartOver as error:
                reason = str(error)
    raise Conflict(f"{reason}, {_ATTEMPTS} times in a row; try again when that has stopped")


def _check_shared(models: list[torch.nn.Module]) -> None:
    if not models:
        raise Unsupported(
            f"the class loaded no weights through transformers; {_OWN_METHOD}, and share it with "
            "Store.get_or_publish and Bundle.load_into"
        )
    for model in models:
        plain = (p for p in model.parameters() if is_ordinary(p) and is_strided(p))
        if not any(_native.find_export(p.untyped_storage().data_ptr()) for p in plain):
            raise Unsupported(
                f"no parameter of the {type(model).__name__} is shared: its files have none of "
                "them, or the class moved or converted them all after loading; ask for the CPU, "
                f"and for the dtype that it will have, or {_OWN_METHOD}"
            )


def _share_weights(call: _Call, model: Any, files: list[str], options: Any) -> LoadStateDictInfo:
    """Stands in for `_load_pretrained_model`. `options` is its LoadStateDictConfig."""
    places = _state_of(model)
    empty = {key: place.tensor for key, place in places.items()}
    stamps = _model_keys.stamps_of(files)
    name = _model_keys.name_for(model, empty, options, stamps)
    published = []  # While it is mapped, it cannot be evicted before we have opened it.

    def publish() -> None:
        _model_keys.wait_until_changes_show(stamps)
        packing, outcome = _load(call, model, files, options, empty)
        source = ascii(os.fspath(options.pretrained_model_name_or_path))[1:-1]
        with torch.inference_mode(False):
            staged = _stage(call.store, name, packing, {"source": source, _NOTE: outcome})
            packing.fill(staged)
        if _model_keys.stamps_of(files) != stamps:
            raise _StartOver("its files changed while they were being read")
        staged.commit()
        published.append(staged)

    try:
        bundle = Bundle(call.store._connection.get_or_publish(name, publish, None))
    except NotFound:
        raise _StartOver(f"{name!r} was deleted before it could be opened") from None
    try:
        return _attach(bundle, model, places, options)
    except Error:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise AlreadyExists(
            f"the name {name!r} is taken by a bundle that is not this model ({error!r}); delete it"
        ) from error


def _state_of(model: torch.nn.Module) -> dict[str, Place]:
    """Its parameters and buffers. Those of a module that it has under two names count once."""
    places = {(id(each.owner), each.name): (key, each) for key, each in places_in(model).items()}
    return {key: place for key, place in places.values() if place.kind != "attribute"}


def _stage(store: Store, name: str, packing: Packing, metadata: dict[str, str]) -> StagedBundle:
    try:
        return store._stage_on_host(name, packing.layout(), metadata, evictable=True)
    except OutOfMemory as error:
        held = [
            f"{each.name!r} ({each.nbytes / 2**20:.1f} MiB) by pid {each.pid}"
            for each in store.holders()
            if each.state == "named" and f'"{each.name}"' not in str(error)
        ]
        if not held:
            raise
        raise OutOfMemory(f"{error}; in use: {', '.join(held[:3])}") from None


def _load(
    call: _Call, model: Any, files: list[str], options: Any, empty: Mapping[str, torch.Tensor]
) -> tuple[Packing, str]:
    """Runs transformers' loader. Returns the tensors that it set, and the note for _attach()."""
    casts: dict[int, tuple[torch.Tensor, Cast]] = {}
    call.casts = casts
    try:
        info, _ = _their_load(model, None, files, options)
    finally:
        call.casts = None
    for key, error in info.conversion_errors.items():
        raise Unsupported(f"transformers could not convert its weights into {key!r}: {error}")

    tensors: dict[str, torch.Tensor | Cast] = {}
    for key, place in _state_of(model).items():
        tensor = place.tensor
        if tensor is empty.get(key):
            continue
        is_plain = key in empty and is_ordinary(tensor) and is_strided(tensor)
        stand_in, cast = casts.get(storage_id(tensor), (None, None)) if is_plain else (None, None)
        if stand_in is not None and cast is not None and tensor.stride() == stand_in.stride():
            tensors[key] = cast
        elif is_plain and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg()):
            tensors[key] = tensor
        else:
            raise Unsupported(f"{key!r} is not a plain tensor in host memory; {_OWN_METHOD}")
    packing = Packing(tensors)
    outcome = {
        "places": packing.places,
        "missing": sorted(info.missing_keys),
        "unexpected": sorted(info.unexpected_keys),
        "mismatched": sorted(info.mismatched_keys),
        "conversions": [i for i, each in enumerate(options.weight_mapping) if each.was_used()],
    }
    return packing, json.dumps(outcome)


def _attach(
    bundle: Bundle, model: Any, places: Mapping[str, Place], options: Any
) -> LoadStateDictInfo:
    """Leaves the model as the loader would have, with views for tensors."""
    outcome = json.loads(bundle._all_metadata[_NOTE])
    with torch.inference_mode(False):
        for key, view in unpack(bundle, outcome["places"]).items():
            owner, name, empty, _ = places[key]
            if view.shape != empty.shape:
                raise ValueError(f"{key} is {list(view.shape)}, not {list(empty.shape)}")
            is_buffer = name in owner._buffers
            tensor: Any = view if is_buffer else torch.nn.Parameter(view, view.is_floating_point())
            tensor._is_hf_initialized = True
            setattr(owner, name, tensor)
    # save_pretrained undoes these.
    model._weight_conversions = [options.weight_mapping[i] for i in outcome["conversions"]]
    for conversion in model._weight_conversions:
        conversion._was_used = True
    mismatched: Any = {(key, *map(torch.Size, shapes)) for key, *shapes in outcome["mismatched"]}
    return LoadStateDictInfo(
        missing_keys=set(outcome["missing"]),
        unexpected_keys=set(outcome["unexpected"]),
        mismatched_keys=mismatched,
        error_msgs=[],
        conversion_errors={},
        skipped_pp_keys=set(),
    )


def _refuse_what_cannot_be_shared(model: Any, state_dict: object, options: Any) -> None:
    devices = {str(device) for device in (options.device_map or {}).values()} - {"cpu"}
    if options.hf_quantizer is not None:
        raise Unsupported(f"a quantizer keeps state outside the weights; {_OWN_METHOD}")
    if state_dict is not None:
        raise Unsupported(f"a state_dict has no files to tell it from another by; {_OWN_METHOD}")
    if options.device_mesh is not None or is_deepspeed_zero3_enabled():  # type: ignore[no-untyped-call]
        raise Unsupported(f"each rank of a distributed model has its own weights; {_OWN_METHOD}")
    if devices:
        raise Unsupported(
            f"the model is bound for {', '.join(sorted(devices))}, but only host memory is "
            "copy-on-write; leave out device_map, and call .to(device) for a private copy"
        )
    for path, part in model.named_modules():
        if type(part).set_extra_state is not torch.nn.Module.set_extra_state:
            raise Unsupported(f"{path or 'the model'} has extra state; {_OWN_METHOD}")


@functools.wraps(_their_load)
def _load_pretrained_model(*args: Any, **kwargs: Any) -> Any:
    call = _call.get()
    if call is None:
        return _their_load(*args, **kwargs)
    given = inspect.signature(_their_load).bind(*args, **kwargs).arguments
    model, options = given["model"], given["load_config"]
    if model in call.models:  # An adapter is being added to it, and stays private.
        return _their_load(*args, **kwargs)
    _refuse_what_cannot_be_shared(model, given["state_dict"], options)
    info = _share_weights(call, model, given["checkpoint_files"], options)
    call.models.append(model)
    return info, None


@functools.wraps(_their_read)
def _spawn_materialize(*args: Any, **kwargs: Any) -> Any:
    """Gives the loader a stand-in for a cast, so that it can later be made straight into the store.

    New pages cost more than the cast does, and a private copy would double the memory.
    """
    call = _call.get()
    # A tensor with an index is the input of a conversion, which needs its values.
    if call is None or call.casts is None or kwargs.get("tensor_idx", 0) is not None:
        return _their_read(*args, **kwargs)
    pool, lazy, device, dtype = args
    source = lazy[...]
    if dtype in (None, source.dtype) or not (is_strided(source) and source.is_contiguous()):
        return _their_read(pool, source, device, dtype, **kwargs)
    stand_in = torch.empty_strided(source.shape, source.stride(), dtype=dtype, device="meta")
    call.casts[storage_id(stand_in)] = stand_in, Cast(source, dtype)
    return lambda: stand_in


PreTrainedModel._load_pretrained_model = staticmethod(_load_pretrained_model)  # type: ignore[method-assign]
core_model_loading.spawn_materialize = _spawn_materialize
