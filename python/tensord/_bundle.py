"""Bundles: tensors under one name, attached in one call and replaced atomically."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tensord import _copies, _imports, _lookup, _native, _pickling, _pinning
from tensord._errors import InvalidArgument, NotFound, WrongType
from tensord._native import Tensor

if TYPE_CHECKING:
    import torch as pytorch
    from numpy.typing import NDArray
    from torch.nn.modules.module import _IncompatibleKeys

    from tensord._rebuild import Builder


class Bundle(Mapping[str, Tensor]):
    """One version of a bundle, from Store.bundle(). Its members are ordinary tensors, in order.

    It stays whole for as long as it or a view of it is held, whatever is published meanwhile. It
    pickles as a Tensor does.
    """

    def __init__(self, members: _native.Members) -> None:
        if not isinstance(members, _native.Members):
            raise WrongType("get a Bundle from Store.bundle() or Store.stage()")
        self._members = members
        self._version = members.version
        # Made on first use. A cached_property has a lock, which a fork could leave held.
        self._all_tensors: dict[str, Tensor] | None = None
        self._metadata: dict[str, str] | None = None
        self._metadata_and_notes: dict[str, str] | None = None

    @property
    def name(self) -> str:
        """The name that it was published under."""
        return self._members.name

    @property
    def version(self) -> int:
        """It rises with each publication, though not by one. Writes to members leave it alone."""
        return self._version

    @property
    def stale(self) -> bool:
        """Whether the name has since been rebound or deleted. It makes no call to the daemon."""
        return self._members.stale

    @property
    def atomic(self) -> bool:
        """Whether its members have one lock, under which a write that fails or dies is undone."""
        return self._members.atomic

    @property
    def torn(self) -> bool:
        """Whether any member is torn."""
        return self._members.torn

    def clear_torn(self) -> None:
        """Accepts every member's data as it is. The bundle must be writable."""
        self._members.clear_torn()

    @property
    def metadata(self) -> dict[str, str]:
        """The text that was published with it."""
        if self._metadata is None:
            items = self._all_metadata.items()
            self._metadata = {key: text for key, text in items if not key.startswith("tensord.")}
        return self._metadata

    @property
    def _all_metadata(self) -> dict[str, str]:
        if self._metadata_and_notes is None:
            self._metadata_and_notes = self._members.metadata
        return self._metadata_and_notes

    @property
    def _tensors(self) -> dict[str, Tensor]:
        """Only for what touches every member: there may be millions."""
        if self._all_tensors is None:
            self._all_tensors = self._members.tensors()
        return self._all_tensors

    @property
    def _device(self) -> str:
        return next((tensor.device for tensor in self.values()), "cpu")

    def state(self, *, copy: bool = True) -> Any:
        """The tree that was published, each value with its own type. A module is its state dict.

        Its tensors and arrays are private copies, all of one moment, or without `copy` views as
        torch() and numpy() give, which on a GPU leaves no way to have NumPy's arrays. A bundle that
        was not made of a tree gives a dict of its members.
        """
        if not copy:
            return self._builder(self._all_metadata).state(arrays_are_views=True)
        with self.read():
            return self._builder(self._all_metadata, copy=True).state()

    def numpy(self) -> dict[str, NDArray[Any]]:
        """Every member's numpy(), with arrays of strings and dates as they were published."""
        if (device := self._device) != "cpu":
            raise WrongType(
                f"the bundle {self.name!r} is on {device}, which NumPy cannot see; call .cpu() "
                "first on a member, or state() for copies of them all"
            )
        if "tensord.arrays" in (notes := self._members.notes()):
            return self._builder(notes).arrays()
        return {key: tensor.numpy() for key, tensor in self._tensors.items()}

    def torch(self) -> dict[str, pytorch.Tensor]:
        """Every member's torch(), with sparse and quantized tensors as they were published."""
        _imports.require_torch("torch()")
        return self._builder(self._members.notes()).tensors()

    def _builder(self, metadata: dict[str, str], copy: bool = False) -> Builder:
        with _imports.lock:
            from tensord import _leaves, _rebuild
        leaves = (_leaves.Copies if copy else _leaves.Views)(self._members, self._tensors)
        return _rebuild.Builder(leaves, metadata)

    def load_into(
        self, module: pytorch.nn.Module, strict: bool = True, *, prefix: str = ""
    ) -> _IncompatibleKeys:
        """module.load_state_dict, but its parameters and buffers become views of this version.

        The module may be on the meta device, and takes the precision of the bundle's floats.
        Parameters keep their identity and `requires_grad`, and one key satisfies a tied group. It
        returns `missing_keys` and `unexpected_keys`. A wrong shape, anything left on meta, no
        matching key, or if `strict` a missing or unexpected one, raises and changes nothing.

        `prefix`, such as "model.", selects the keys that start with it, and strips it.
        """
        _imports.require_torch("load_into")
        with _imports.lock:
            from tensord import _modules, _rebuild

        writable = any(not tensor.readonly for tensor in self._tensors.values())
        return _modules.load_into(
            module,
            lambda: _rebuild.ModuleState.of(self._builder(self._all_metadata)),
            strict,
            prefix,
            writable,
        )

    def pin_memory(self) -> Bundle:
        """As Tensor's, for every member of this version. Returns this bundle."""
        _pinning.pin(self._members.pin)
        return self

    def read(self, timeout: float | None = None, *, allow_torn: bool = False) -> _native.Lock[None]:
        """The shared locks of all the members, for `with`."""
        return _native.lock_members(self._tensors.values(), (), timeout, allow_torn)

    def write(self, timeout: float | None = None, *, repair: bool = False) -> _native.Lock[None]:
        """The exclusive locks of all the members, for `with`.

        With `repair` it also locks torn members, which leaving without an exception mends.
        """
        return _native.lock_members((), self._tensors.values(), timeout, repair)

    def __getitem__(self, key: str) -> Tensor:
        member = self._members.find(key)
        if member is None:
            raise NotFound(f"the bundle {self.name!r} has no member {key!r}")
        return member

    def __setitem__(self, key: str, value: Tensor) -> None:
        """Only for `b[key] += x`, which ends by assigning the member that it has updated."""
        if not (isinstance(value, Tensor) and value._is_same_view(self[key])):
            raise WrongType(f"a bundle's members cannot be replaced; use b[{key!r}].copy_(value)")

    def __iter__(self) -> Iterator[str]:
        return map(self._members.key_at, range(len(self)))

    def __len__(self) -> int:
        return self._members.size()

    def _ipython_key_completions_(self) -> list[str]:
        return _lookup.complete_keys(self)

    __eq__ = object.__eq__  # A Mapping would compare the tensors.
    __hash__ = object.__hash__

    def reference(self) -> _pickling.Reference:
        """What any pickler takes by reference, and loads as this. Plain pickle stores values."""
        return _pickling.Reference(self, _pickling.reduce_bundle)

    def __reduce__(self) -> Any:
        return _copies.reduce_bundle(self)

    def __copy__(self) -> Bundle:
        return self

    def __deepcopy__(self, memo: object) -> Bundle:
        return _copies.clone_bundle(self)

    def __repr__(self) -> str:
        return f"tensord.Bundle({self.name!r}, version={self.version}, {len(self)} members)"


def _claim(socket: bytes, reference: bytes) -> Bundle:
    """Unpickles. Its name is in the pickles."""
    return Bundle(_pickling.connection_to(socket).claim_bundle(reference))


class StagedBundle(Bundle):
    """The next version, from Store.stage(): writable, at first zeros, and seen by nobody else.

    Leaving its `with` block commits it, unless an exception is what leaves it. Its version is 0
    until then.
    """

    def __init__(self, staging: _native.Staging) -> None:
        super().__init__(staging.members)
        self._staging: _native.Staging | None = staging

    def commit(self) -> int:
        """Creates or replaces the bundle atomically, and returns its version."""
        staging, self._staging = self._staging, None
        if staging is None:
            raise InvalidArgument(f"{self.name!r} has been committed or abandoned already")
        self._version = staging.commit()
        return self._version

    def __enter__(self) -> StagedBundle:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None and self._staging is not None:
            self.commit()
        self._staging = None
