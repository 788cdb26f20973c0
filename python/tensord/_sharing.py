"""share_memory_: moving torch tensors into a store, in place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from tensord import _imports, _native
from tensord._arrays import Description, check_plain, is_module, is_torch, tensors_of
from tensord._dtypes import name_of
from tensord._errors import (
    AlreadyExists,
    Conflict,
    InvalidArgument,
    NotFound,
    Unsupported,
    WrongType,
)
from tensord._native import Tensor
from tensord._store import Store, connect
from tensord._views import shared_storage

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def share_memory_(x: T, name: str | None = None, store: Store | None = None) -> T:
    """Moves a torch tensor, a module, or a list or dict of those into a store. Returns `x`.

    Each whole storage is copied once, and the tensors in `x` are rebound to the copy. They keep
    their device, identity, ties and `requires_grad`. A module's attributes that are views of them
    follow, and other aliases of the old storage stay valid and private. Tensors that are in the
    store already stay put, unless they need the name or are copy-on-write.

    With a name, any process can open a tensor as NAME, and those of anything else as NAME:KEY. The
    name must be free. `store=None` means `connect()`. If this raises, nothing has moved.
    """
    if store is not None and not isinstance(store, Store):
        raise WrongType(f"store must be a tensord.Store, not {type(store).__name__}")
    if isinstance(x, Tensor) and name is None:
        return x
    attributes: list[torch.Tensor] = []
    tensors = list(_find_tensors(x, "", (), attributes))
    for _, tensor in tensors:
        check_plain(tensor)
        name_of(tensor.dtype)
        if not (tensor.is_cpu or tensor.is_cuda):
            raise Unsupported(
                f"the tensor is on {tensor.device}, but tensord has only cpu and cuda"
            )

    if name is None:
        moving = [tensor for _, tensor in tensors if not _is_in(tensor, store)]
        copies = _copy_unnamed(moving, store or connect()) if moving else []
    else:
        store = store or connect()
        addresses = [name if is_torch(x) else f"{name}:{key}" for key, _ in tensors]
        moving = [tensor for _, tensor in tensors]
        if moving and all(_is_named(t, a, store) for t, a in zip(moving, addresses, strict=True)):
            return x
        copies = (
            [_copy_named(x, name, store)] if is_torch(x) else _copy_bundle(tensors, name, store)
        )
    _rebind(moving, copies, attributes)
    return x


def _find_tensors(
    x: object, key: str, parents: tuple[int, ...], attributes: list[torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """It adds to `attributes` the tensors of modules that are neither parameters nor buffers."""
    if is_torch(x):
        yield key, x
        return
    items: list[tuple[object, object]]
    if is_module(x):
        items = list(tensors_of(x))
        attributes += (v for part in x.modules() for v in vars(part).values() if is_torch(v))
    elif isinstance(x, Mapping):
        items = list(x.items())
    elif isinstance(x, list | tuple):
        items = list(enumerate(x))
    elif parents and (x is None or isinstance(x, int | float | complex | str)):
        return  # Such as the epoch in a checkpoint.
    else:
        raise WrongType(
            f"share_memory_ cannot move a {type(x).__name__} in place: it takes torch tensors, "
            "modules, and lists and dicts of those; use Store.put for a copy"
        )
    if id(x) not in parents:
        for part, item in items:
            path = f"{key}.{part}" if key else str(part)
            yield from _find_tensors(item, path, (*parents, id(x)), attributes)


def _storage_behind(tensor: torch.Tensor) -> Tensor | None:
    return shared_storage(_native.find_export(tensor.untyped_storage().data_ptr()))


def _is_in(tensor: torch.Tensor, store: Store | None) -> bool:
    if tensor.untyped_storage().nbytes() == 0:
        return True  # There is nothing to move.
    storage = _storage_behind(tensor)
    return storage is not None and (store is None or store._holds(storage))


def _is_named(tensor: torch.Tensor, address: str, store: Store) -> bool:
    storage = _storage_behind(tensor)
    if storage is None and tensor.untyped_storage().nbytes() > 0:
        return False
    try:
        named = store.open(address)
    except NotFound:
        return False
    return named.shape == tensor.shape and (storage is None or named.shares_storage(storage))


def _bytes_of(tensor: torch.Tensor) -> Description:
    storage = tensor.untyped_storage()
    return Description(
        storage, storage.data_ptr(), "uint8", (storage.nbytes(),), (1,), tensor.is_cuda
    )


def _placement(tensor: torch.Tensor) -> _native.Placement:
    return name_of(tensor.dtype), tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _storage_key(tensor: torch.Tensor) -> tuple[int, int]:
    """Equal for tied tensors. Empty storages all have the address 0, but are not tied."""
    storage = tensor.untyped_storage()
    return storage.data_ptr() or id(tensor), storage.nbytes()


def _put(
    store: Store, name: str | None, tensor: torch.Tensor, placement: _native.Placement | None
) -> Tensor:
    """A copy of the whole storage, on the same device."""
    return store._connection.put(
        name, _bytes_of(tensor), str(tensor.device), None, placement, False, None
    )


def _copy_unnamed(tensors: list[torch.Tensor], store: Store) -> list[Tensor]:
    copies: dict[tuple[int, int], Tensor] = {}
    for tensor in tensors:
        if _storage_key(tensor) not in copies:
            copies[_storage_key(tensor)] = _put(store, None, tensor, None)
    return [copies[_storage_key(tensor)] for tensor in tensors]


def _check_resolved(tensor: torch.Tensor) -> None:
    if tensor.is_conj() or tensor.is_neg():
        raise Unsupported("a lazily conjugated or negated view cannot be named; resolve it first")


def _copy_named(tensor: torch.Tensor, name: str, store: Store) -> Tensor:
    _check_resolved(tensor)
    return _put(store, name, tensor, _placement(tensor))


def _copy_bundle(tensors: list[tuple[str, torch.Tensor]], name: str, store: Store) -> list[Tensor]:
    devices = sorted({str(tensor.device) for _, tensor in tensors}) or ["cpu"]
    if len(devices) > 1:
        raise InvalidArgument(
            f"the tensors are on {' and '.join(devices)}, but a bundle is on one device; "
            "share them without a name, or under one for each device"
        )
    positions: dict[tuple[int, int], int] = {}
    storages: list[Description] = []
    members = []
    for key, tensor in tensors:
        _check_resolved(tensor)
        position = positions.setdefault(_storage_key(tensor), len(storages))
        if position == len(storages):
            storages.append(_bytes_of(tensor))
        members.append((key, position, _placement(tensor)))
    try:
        return store._connection.put_bundle(name, storages, members, devices[0])
    except Conflict:
        raise AlreadyExists(f"share_memory_ {name!r}: the name is taken") from None


def _rebind(
    tensors: list[torch.Tensor], copies: list[Tensor], attributes: list[torch.Tensor]
) -> None:
    if not tensors:
        return
    with _imports.lock:
        from tensord import _autograd, _torch
        from tensord._places import is_ordinary, is_strided, storage_id

    moves = list(zip(tensors, copies, strict=True))
    copy_of = {storage_id(tensor): copy for tensor, copy in moves}
    for tensor in attributes:
        if is_ordinary(tensor) and is_strided(tensor) and storage_id(tensor) in copy_of:
            moves.append((tensor, copy_of[storage_id(tensor)]))
    steps = [(tensor, tensor.data, _torch.like(tensor, copy)) for tensor, copy in moves]
    try:
        for tensor, _, view in steps:
            tensor.data = view
            _autograd.watch(tensor)
    except BaseException:  # Such as Ctrl-C, which would otherwise part tied tensors.
        for tensor, before, _ in steps:
            tensor.data = before
        raise
