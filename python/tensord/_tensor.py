"""The methods of Tensor that are about other Python libraries and protocols."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tensord import _cuda, _pickling
from tensord._arrays import is_torch
from tensord._dtypes import NOT_IN_NUMPY, DType, from_ml_dtypes, name_of
from tensord._errors import Error, InvalidArgument, Unsupported, WrongType
from tensord._native import Tensor

if TYPE_CHECKING:
    import torch as pytorch
    from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., object])

_SUMMARISE_ABOVE = 1000
_EDGE_ITEMS = 3


def method(
    name: str, wrap: Callable[[Any], object] = lambda function: function
) -> Callable[[F], F]:
    """Adds the function to the native class under that name."""

    def add(function: F) -> F:
        function.__name__, function.__qualname__ = name, f"Tensor.{name}"
        setattr(Tensor, name, wrap(function))
        return function

    return add


@method("dtype", property)
def _dtype(self: Tensor) -> DType:
    """The dtype. It equals its name, and PyTorch's and NumPy's dtype of that name."""
    return DType(self._dtype_name)


@method("T", property)
def _reversed(self: Tensor) -> Tensor:
    """A view with the dimensions in reverse order."""
    return self.permute(range(self.ndim)[::-1])


@method("view")
def _view(self: Tensor, *shape: Any) -> Tensor:
    """A view in another shape, where one size may be -1, or of the same bytes as another dtype."""
    one = shape[0] if len(shape) == 1 else None
    if isinstance(one, str | type) or type(one).__name__.lower().endswith("dtype"):
        return self._view_dtype(name_of(one))
    return self._view_shape(*shape)


@method("contiguous")
def _contiguous(self: Tensor) -> Tensor:
    """This tensor if it is contiguous, else an unnamed copy."""
    return self if self.is_contiguous() else self.clone()


@method("to")
def _to(self: Tensor, *targets: Any, device: object = None, dtype: object = None) -> Tensor:
    """This tensor if it has that dtype and device (or another tensor's), else an unnamed copy."""
    for target in targets:
        if isinstance(target, Tensor) or is_torch(target):
            device, dtype = target.device, target.dtype
        elif type(target).__name__ == "device" or str(target).startswith(("cpu", "cuda")):
            device = target
        else:
            dtype = target
    where = self.device if device is None else _cuda.device_name(device)
    name = self._dtype_name if dtype is None else name_of(dtype)
    return (
        self if (where, name) == (self.device, self._dtype_name) else self._converted(where, name)
    )


def _add_conversion(name: str, target: str) -> None:
    def convert(self: Tensor) -> Tensor:
        return _to(self, target)

    convert.__doc__ = f'to("{target}")'
    method(name)(convert)


for _name in ("cpu", "cuda", "half", "bfloat16", "float", "double", "short", "int", "long", "bool"):
    _add_conversion(_name, _name)


@method("numpy")
def _numpy(self: Tensor) -> NDArray[Any]:
    """An array over the same memory, which takes no lock. It is not writeable if this is read-only.

    bfloat16 and the float8 dtypes need the package ml_dtypes.
    """
    if self.is_cuda:
        raise WrongType(
            f"the tensor is on {self.device}, which NumPy cannot see; call .cpu() first"
        )
    name = self._dtype_name
    if name in NOT_IN_NUMPY:
        return _bits(self).view(from_ml_dtypes(name))
    return np.asarray(memoryview(self))


def _bits(self: Tensor) -> NDArray[Any]:
    return np.asarray(memoryview(self._view_dtype(NOT_IN_NUMPY[self._dtype_name])))


@method("torch")
def _torch(self: Tensor) -> pytorch.Tensor:
    """A torch tensor over the same memory, which takes no lock.

    If this is read-only, a write to it stays private, and that page stops following the store. On a
    GPU there is no such protection.
    """
    try:
        from tensord._torch import view
    except ImportError as error:
        raise Unsupported(f"this needs PyTorch: {error}") from error
    return view(self, self._writable_export())


@method("__array__")
def _array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    array = _numpy(self)
    if dtype is None or array.dtype == dtype:
        return array.copy() if copy else array
    if copy is False:
        raise InvalidArgument(f"converting {self.dtype} to {np.dtype(dtype)} needs a copy")
    return array.astype(dtype)


@method("__dlpack__")
def _dlpack(
    self: Tensor,
    *,
    stream: object = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    # On a GPU our own work has finished already, so the consumer's stream has nothing to wait for.
    if self.is_cuda and dl_device == (1, 0):
        if copy is False:
            raise BufferError("a tensor on a GPU reaches the CPU only as a copy")
        self, copy, stream = self.cpu(), False, None
    if not self.is_cuda and stream not in (None, -1):
        raise InvalidArgument("a tensor on the CPU has no stream")
    exporter = (self.clone() if copy else self)._dlpack_exporter()
    return exporter.__dlpack__(max_version=max_version, dl_device=dl_device)


@method("__dlpack_device__")
def _dlpack_device(self: Tensor) -> tuple[int, int]:
    return (2, int(self.device.removeprefix("cuda:"))) if self.is_cuda else (1, 0)


@method("__cuda_array_interface__", property)
def _cuda_array_interface(self: Tensor) -> dict[str, Any]:
    return _cuda.interface_of(self)


def _snapshot(self: Tensor) -> NDArray[Any]:
    """A private copy, taken under the read lock, in a dtype that NumPy has."""
    if self._dtype_name in NOT_IN_NUMPY:
        return np.array(self._floats(), dtype=np.float32).reshape(self.shape)
    if self.is_cuda:
        return np.frombuffer(self._row_major_bytes(), self._dtype_name).reshape(self.shape)
    with self.read():
        return _numpy(self).copy()


@method("tolist")
def _tolist(self: Tensor) -> Any:
    """The elements as nested lists of Python numbers, read under the lock."""
    return _snapshot(self).tolist()


def _add_comparison(name: str) -> None:
    def compare(self: Tensor, other: Any) -> Any:
        if isinstance(other, Tensor):
            other = _snapshot(other)
        elif not isinstance(other, int | float | complex | np.ndarray | np.generic):
            return NotImplemented
        return getattr(operator, name)(_snapshot(self), other)

    compare.__doc__ = "Elementwise, as a NumPy array of bool."
    method(f"__{name}__")(compare)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _add_comparison(_name)


def _add_number_conversion(kind: Callable[[Any], object]) -> None:
    method(f"__{kind.__name__}__")(lambda self: kind(self.item()))


for _kind in (bool, int, float, complex):
    _add_number_conversion(_kind)


@method("__index__")
def _index(self: Tensor) -> int:
    if self.numel() != 1 or "int" not in self._dtype_name:
        raise WrongType("only an integer tensor of one element can be an index")
    return int(self)


@method("__format__")
def _format(self: Tensor, specification: str) -> str:
    return format(self.item() if self.ndim == 0 else repr(self), specification)


@method("__neg__")
def _negated(self: Tensor) -> Tensor:
    return self.clone().neg_()


@method("__abs__")
def _absolute(self: Tensor) -> Tensor:
    return self.clone().abs_()


@method("__len__")
def _length(self: Tensor) -> int:
    if self.ndim == 0:
        raise WrongType("a tensor without dimensions has no length")
    return self.size(0)


@method("__iter__")
def _iterate(self: Tensor) -> Iterator[Tensor]:
    return (self[i] for i in range(len(self)))


@method("__reduce__")
def _reduce(self: Tensor) -> tuple[Any, ...]:
    return _pickling.claim, _pickling.reference_to(self)


@method("__copy__")
def _copy(self: Tensor) -> Tensor:
    return self[...]


@method("__deepcopy__")
def _deepcopy(self: Tensor, memo: object) -> Tensor:
    return self.clone()


def _shown_values(self: Tensor, summarise: bool) -> NDArray[Any] | None:
    if self.is_cuda:
        if not summarise:
            with contextlib.suppress(Error), self.read(timeout=0, allow_torn=True):
                return _snapshot(self)
        return None
    if self._dtype_name not in NOT_IN_NUMPY:
        return _numpy(self)
    values = _bits(self)
    if summarise:  # One item stands for the middle of each dimension.
        edges = [*range(_EDGE_ITEMS + 1), *range(-_EDGE_ITEMS, 0)]
        values = values[np.ix_(*(edges if n > len(edges) else range(n) for n in values.shape))]
    return np.array([self._decode(int(bits)) for bits in values.flat]).reshape(values.shape)


@method("__repr__")
def _repr(self: Tensor) -> str:
    """It waits for no lock, so that a debugger can always show it."""
    summarise = self.numel() > _SUMMARISE_ABOVE
    values = _shown_values(self, summarise)
    prefix = "tensord.Tensor("
    text = (
        "..."
        if values is None
        else np.array2string(
            values,
            max_line_width=100,
            precision=4,
            separator=", ",
            prefix=prefix,
            threshold=0 if summarise else _SUMMARISE_ABOVE,
            edgeitems=_EDGE_ITEMS,
        )
    )
    notes = {
        f"shape={self.shape}": summarise or values is None or self.numel() == 0,
        f"dtype={self.dtype}": True,
        f"device={self.device!r}": self.is_cuda,
        f"name={self.name!r}": self.name is not None,
        "readonly=True": self.readonly,
        "torn=True": self.torn,
    }
    return prefix + ", ".join([text, *(note for note, shown in notes.items() if shown)]) + ")"
