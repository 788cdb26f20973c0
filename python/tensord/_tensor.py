"""The methods of Tensor that are about other Python libraries and protocols."""

# Each `self` is a Tensor, which mypy refuses in a class of another name.
# mypy: disable-error-code="misc"

from __future__ import annotations

import contextlib
import functools
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tensord import _copies, _cuda, _dlpack, _imports, _pickling, _pinning, _torch_functions, _views
from tensord._arrays import is_torch, read_array, snapshot
from tensord._cuda import is_torch_device
from tensord._dtypes import (
    NOT_IN_NUMPY,
    OPAQUE,
    DType,
    Kind,
    decode,
    from_ml_dtypes,
    is_dtype,
    kind_of,
    name_of,
)
from tensord._errors import Error, InvalidArgument, WrongType
from tensord._lists import Listed
from tensord._native import Export, Tensor, lock

if TYPE_CHECKING:
    import torch as pytorch
    from numpy.typing import NDArray

_SUMMARISE_ABOVE = 1000
_EDGE_ITEMS = 3


@functools.cache
def _torch_viewer() -> Callable[[Tensor, Export], pytorch.Tensor]:
    _imports.require_torch("torch()")
    with _imports.lock:
        from tensord._torch import view
    return view


def _bits(self: Tensor) -> NDArray[Any]:
    return np.asarray(memoryview(self._view_dtype(NOT_IN_NUMPY[self._dtype_name])))


def _as_dtype(self: Tensor, name: str) -> Tensor:
    """to(name) for a canonical name, without the search for what an argument stands for."""
    return self if self._dtype_name == name else self._converted(self.device, name)


def _shown_values(self: Tensor, summarise: bool) -> NDArray[Any] | None:
    if self._dtype_name in OPAQUE:
        self = self._view_dtype("uint8")
    if self.is_cuda:
        if not summarise:
            with contextlib.suppress(Error), self.read(timeout=0, allow_torn=True):
                return snapshot(self)
        return None
    values = _views.peek(self)
    if self._dtype_name not in NOT_IN_NUMPY:
        return values
    if summarise:  # One item stands for the middle of each dimension.
        edges = [*range(_EDGE_ITEMS + 1), *range(-_EDGE_ITEMS, 0)]
        values = values[np.ix_(*(edges if n > len(edges) else range(n) for n in values.shape))]
    return decode(values, self._dtype_name).astype(float)


def _compare(self: Tensor, other: Any, relation: Callable[[Any, Any], Any]) -> Any:
    """Elementwise, as a NumPy array of bool. PyTorch answers for its own tensors."""
    if (result := self._compare_alike(other, relation.__name__)) is not None:
        return result
    comparable = isinstance(other, numbers.Number | Sequence) or hasattr(other, "__array__")
    if not comparable or is_torch(other) or isinstance(other, str | bytes):
        return NotImplemented
    if isinstance(other, Tensor):
        if _numpy_sees(self) and _numpy_sees(other):
            with lock(read=[self, other]):
                return relation(self.numpy(), other.numpy())
        other = snapshot(other)
    elif type(other) in (int, float, complex):
        if kind_of(self._dtype_name) >= Kind.REAL:
            other = _rounded(other, self._dtype_name)
        if _numpy_sees(self):
            with self.read():
                return relation(self.numpy(), other)
    return relation(snapshot(self), other)  # Other libraries' code must not run under our lock.


def _numpy_sees(tensor: Tensor) -> bool:
    return not (tensor.is_cuda or tensor._dtype_name in NOT_IN_NUMPY)


def _rounded(number: complex, dtype: str) -> Any:
    """What fill_ would store, so that the two are equal. A number that does not fit stays."""
    try:
        return decode(Listed(number, read_array).to_array(dtype), dtype)
    except InvalidArgument:
        return number


def _refuse_in_place(self: Tensor, other: object) -> NoReturn:
    """Without this, Python would let an array on the right rebind the name to a private result."""
    raise WrongType("tensord has no such in-place op; apply it to .numpy() or .torch() in write()")


class _Methods:
    @property
    def dtype(self: Tensor) -> DType:
        """The dtype. It equals its name, and PyTorch's and NumPy's dtype of that name."""
        return DType(self._dtype_name)

    @property
    def T(self: Tensor) -> Tensor:
        """A view with the dimensions in reverse order."""
        return self.permute(range(self.ndim)[::-1])

    def view(self: Tensor, *shape: Any) -> Tensor:
        """A view in another shape, where one size may be -1, or of these bytes as another dtype."""
        if len(shape) == 1 and is_dtype(shape[0]):
            return self._view_dtype(name_of(shape[0]))
        return self._view_shape(*shape)

    def contiguous(self: Tensor) -> Tensor:
        """This tensor if it is contiguous, else an unnamed copy."""
        return self if self.is_contiguous() else self.clone()

    def to(self: Tensor, *targets: Any, device: object = None, dtype: object = None) -> Tensor:
        """This tensor if it has that dtype and device (or a tensor's), else an unnamed copy."""
        for target in targets:
            if isinstance(target, Tensor) or is_torch(target):
                device, dtype = target.device, target.dtype
            elif is_torch_device(target) or str(target).startswith(("cpu", "cuda")):
                device = target
            else:
                dtype = target
        where = self.device if device is None else _cuda.device_name(device)
        name = self._dtype_name if dtype is None else name_of(dtype)
        return (
            self
            if (where, name) == (self.device, self._dtype_name)
            else self._converted(where, name)
        )

    def numpy(self: Tensor) -> NDArray[Any]:
        """An array over the same memory, which takes no lock. It is read-only if this is.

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

    def torch(self: Tensor) -> pytorch.Tensor:
        """A torch tensor over the same memory, which takes no lock.

        If this is read-only, a write to it stays private, and that page stops following the store.
        On a GPU there is no such protection.
        """
        return _torch_viewer()(self, self._writable_export())

    def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        if dtype is None or array.dtype == dtype:
            return array.copy() if copy else array
        if copy is False:
            raise InvalidArgument(f"converting {self.dtype} to {np.dtype(dtype)} needs a copy")
        return array.astype(dtype)

    def __dlpack__(
        self: Tensor,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return _dlpack.capsule(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self: Tensor) -> tuple[int, int]:
        return (2, int(self.device.removeprefix("cuda:"))) if self.is_cuda else (1, 0)

    @property
    def __cuda_array_interface__(self: Tensor) -> dict[str, Any]:
        return _cuda.interface_of(self)

    def tolist(self: Tensor) -> Any:
        """The elements as nested lists of Python numbers, read under the lock."""
        return snapshot(self).tolist()

    def __eq__(self: Tensor, other: object) -> Any:
        return _compare(self, other, operator.eq)

    def __ne__(self: Tensor, other: object) -> Any:
        return _compare(self, other, operator.ne)

    def __lt__(self: Tensor, other: object) -> Any:
        return _compare(self, other, operator.lt)

    def __le__(self: Tensor, other: object) -> Any:
        return _compare(self, other, operator.le)

    def __gt__(self: Tensor, other: object) -> Any:
        return _compare(self, other, operator.gt)

    def __ge__(self: Tensor, other: object) -> Any:
        return _compare(self, other, operator.ge)

    def __contains__(self: Tensor, value: object) -> bool:
        equal = self == value
        return equal if isinstance(equal, bool) else bool(equal.any())

    __imod__ = __imatmul__ = __ilshift__ = __irshift__ = _refuse_in_place
    __iand__ = __ior__ = __ixor__ = _refuse_in_place

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return _torch_functions.call(function, args, kwargs or {})

    def __bool__(self: Tensor) -> bool:
        return bool(self.item())

    def __int__(self: Tensor) -> int:
        return int(self.item())

    def __float__(self: Tensor) -> float:
        return float(self.item())

    def __complex__(self: Tensor) -> complex:
        return complex(self.item())

    def __index__(self: Tensor) -> int:
        # As in NumPy. bytes() would take any index for a length, and not look at the buffer.
        if self.ndim != 0 or kind_of(self._dtype_name) != Kind.INTEGER:
            raise WrongType("only an integer tensor without dimensions is an index; call .item()")
        return int(self)

    def __format__(self: Tensor, specification: str) -> str:
        return format(self.item() if self.ndim == 0 else repr(self), specification)

    def __neg__(self: Tensor) -> Tensor:
        return self.clone().neg_()

    def __abs__(self: Tensor) -> Tensor:
        return self.clone().abs_()

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __reversed__(self: Tensor) -> Iterator[Tensor]:
        return (self[i] for i in reversed(range(len(self))))

    def reference(self: Tensor) -> _pickling.Reference:
        """What any pickler takes by reference, and loads as this. Plain pickle stores values."""
        return _pickling.Reference(self, _pickling.reduce_tensor)

    def __reduce__(self: Tensor) -> Any:
        return _copies.reduce_tensor(self)

    def __copy__(self: Tensor) -> Tensor:
        return self[...]

    def __deepcopy__(self: Tensor, memo: object) -> Tensor:
        return self.clone()

    def __repr__(self: Tensor) -> str:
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
                formatter={"int": "{:#04x}".format} if self._dtype_name in OPAQUE else None,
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
            "atomic=True": self.atomic,
            "torn=True": self.torn,
        }
        return prefix + ", ".join([text, *(note for note, shown in notes.items() if shown)]) + ")"

    # These come last, since they hide built-in types from later annotations.

    def cpu(self: Tensor) -> Tensor:
        """to("cpu")"""
        return self.to("cpu")

    def cuda(self: Tensor) -> Tensor:
        """to("cuda")"""
        return self.to("cuda")

    def pin_memory(self: Tensor) -> Tensor:
        """Registers its storage with CUDA, in place, and returns this tensor.

        Copies to and from a GPU are then direct, and can be asynchronous: finish them before you
        release a lock. A read-only tensor's torch() is copy-on-write, and so is not pinned. It
        does nothing on a GPU, and raises Unsupported if this process cannot use CUDA.
        """
        _pinning.pin(self._pin)
        return self

    def half(self: Tensor) -> Tensor:
        """to("half")"""
        return _as_dtype(self, "float16")

    def bfloat16(self: Tensor) -> Tensor:
        """to("bfloat16")"""
        return _as_dtype(self, "bfloat16")

    def float(self: Tensor) -> Tensor:
        """to("float")"""
        return _as_dtype(self, "float32")

    def double(self: Tensor) -> Tensor:
        """to("double")"""
        return _as_dtype(self, "float64")

    def short(self: Tensor) -> Tensor:
        """to("short")"""
        return _as_dtype(self, "int16")

    def int(self: Tensor) -> Tensor:
        """to("int")"""
        return _as_dtype(self, "int32")

    def long(self: Tensor) -> Tensor:
        """to("long")"""
        return _as_dtype(self, "int64")

    def bool(self: Tensor) -> Tensor:
        """to("bool")"""
        return _as_dtype(self, "bool")


# A native class cannot have a Python class as its base, so it gets the definitions themselves.
for _name, _definition in vars(_Methods).items():
    if isinstance(_definition, FunctionType | property | classmethod):
        setattr(Tensor, _name, _definition)
