"""Describing NumPy arrays, torch tensors and lists to the library, with a copy only if need be."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeGuard

import numpy as np

from tensord import _imports
from tensord._cuda import device_of, read_interface, wait_for_torch
from tensord._dtypes import NOT_IN_NUMPY, OPAQUE, Kind, decode, holder_of, kind_of, name_of
from tensord._errors import Error, InvalidArgument, Unsupported, WrongType, context
from tensord._lists import Listed, is_list, is_number
from tensord._native import Message, Tensor

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray


class Description(NamedTuple):
    """Memory that the library may read for as long as this lives. Strides count elements."""

    owner: object
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_cuda: bool = False


def is_torch(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a torch tensor, without importing PyTorch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: object) -> bool:
    """Whether it is a tensor, an array or a NumPy number, of any library."""
    known = isinstance(value, Tensor | np.ndarray | np.number | np.bool_) or is_torch(value)
    return known or hasattr(value, "__cuda_array_interface__")


def is_module(value: object) -> TypeGuard[torch.nn.Module]:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def tensors_of(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Every parameter and buffer, under each of its keys."""
    parameters = module.named_parameters(remove_duplicate=False)
    return [*parameters, *module.named_buffers(remove_duplicate=False)]


def needs_gradient(value: object) -> bool:
    """Whether autograd would follow an op on it, backwards or forwards."""
    if not is_torch(value):
        return False
    pytorch = sys.modules["torch"]
    has_tangent = pytorch.autograd.forward_ad.unpack_dual(value).tangent is not None
    return has_tangent or (value.requires_grad and pytorch.is_grad_enabled())


def as_number(value: Any) -> object:
    """A NumPy number, or a tensor without dimensions, as Python's. Anything else as it is."""
    if getattr(value, "ndim", None) != 0:
        return value
    if isinstance(value, np.ndarray | np.generic):
        _dtype_of_numpy(value)
    return value.item()


def snapshot(tensor: Tensor) -> NDArray[Any]:
    """A private copy, taken under the read lock, in a dtype that NumPy has."""
    name = tensor._dtype_name
    if name in NOT_IN_NUMPY or tensor.is_cuda:
        encoded = np.frombuffer(tensor._row_major_bytes(), NOT_IN_NUMPY.get(name, name))
        return decode(encoded, name).reshape(tensor.shape)
    with tensor.read():
        return tensor.numpy().copy()


def describe(value: object, wanted: str | None, exactly: bool = False) -> Tensor | Description:
    """Any array-like. An array keeps its dtype.

    A number or a list gets `wanted`, which its values must fit. It gets the dtype that PyTorch
    would give it if that is None, or if `exactly` is set and `wanted` is of a lower kind.
    """
    if isinstance(value, Tensor) or type(value) is Description:
        return value
    if type(value) is np.ndarray:  # The usual case, ahead of slower questions.
        return describe_numpy(value, name_of(value.dtype))
    if is_torch(value):
        return _describe_torch(value)
    if not (is_list(value) or is_number(value)):
        return _describe_array(value)
    listed = Listed(value, read_array)
    if wanted is None or (exactly and listed.kind > kind_of(wanted)):
        # Only for Python's plain types is PyTorch's narrow default expected.
        plain = type(value) in (float, complex) or isinstance(value, list | tuple)
        wanted = listed.dtype(wide=not plain)
    return _describe_listed(listed, wanted)


def describe_one_of_many(value: object, name: str) -> Tensor | Description:
    with context(f"put_many: {name!r}"):
        return describe(value, None)


def describe_member(value: object, key: str) -> Tensor | Description:
    try:  # context() would take as long as the rest.
        return value if isinstance(value, Description) else describe(value, None)
    except Error as error:
        raise type(error)(f"member {key!r}: {error}") from None


def describe_message(value: Any, dtype: str) -> Tensor | Description:
    """What is copied into a slot of that dtype. A list takes the dtype if its numbers will do."""
    return describe(value.tensor if isinstance(value, Message) else value, dtype, True)


def describe_rows(value: object, _detail: None) -> Tensor | Description:
    """For a table. A list gets a dtype that keeps its values, for the library to check."""
    if isinstance(value, np.generic):
        return describe(np.asarray(value), None)
    if not is_list(value) or type(value) is Description:
        return describe(value, None)
    listed = Listed(value, read_array)
    return _describe_listed(listed, listed.dtype(wide=True))


def describe_index(value: object) -> Tensor | Description:
    """Positions. A list of bools stays one, to be refused rather than read as 0 and 1."""
    if is_list(value) and value and Listed(value, read_array).kind == Kind.BOOL:
        return describe(value, None)
    return describe(value, "int64", True)


def describe_operand(
    value: object, dtype: str, use: Literal["stored", "in place", "new"], copy: bool
) -> object:
    """The operand of an op on a tensor of that dtype, as a Description or a Python number.

    `use` says whether it is stored in the tensor, or computed with in place or for a new tensor.
    """
    if isinstance(value, np.generic):
        return as_number(value)
    if is_list(value):
        listed = Listed(value, read_array)
        return _describe_listed(listed, _operand_dtype(listed, dtype, use))
    if copy and device_of(value) == "cpu":  # The library knows all of its mappings on a GPU.
        value = value.clone() if is_torch(value) else np.array(value)
    return describe(value, None)


def _operand_dtype(listed: Listed, dtype: str, use: str) -> str:
    if use == "stored":
        return dtype
    if listed.kind == kind_of(dtype) == Kind.INTEGER and (use == "in place" or dtype == "uint64"):
        # As for a single number, an unsigned dtype takes a negative one whose magnitude fits.
        least, greatest = listed.bounds()
        subtracts = least < 0 and dtype[0] == "u" and max(-least, greatest) <= np.iinfo(dtype).max
        return "int64" if subtracts else dtype
    return listed.dtype(wide=holder_of(dtype) not in ("float16", "float32", "complex64"))


def _describe_listed(listed: Listed, dtype: str) -> Description:
    return describe_numpy(listed.to_array(dtype), dtype)


def read_array(item: Any) -> tuple[NDArray[Any], str]:
    """The values of an array in a list, in a dtype that NumPy has, and its own dtype."""
    if isinstance(item, Tensor):
        return snapshot(item), item._dtype_name
    if is_torch(item):
        dtype = name_of(item.dtype)
        check_plain(item)
        if dtype in OPAQUE:
            raise Unsupported(f"a list cannot hold {dtype}, which is only stored; stack it first")
        return (item.float() if dtype in NOT_IN_NUMPY else item).numpy(force=True), dtype
    array = _as_array(item)
    dtype = _dtype_of_numpy(array)
    return np.asarray(array, holder_of(dtype)), dtype


def _describe_array(value: object) -> Description:
    if hasattr(value, "__cuda_array_interface__"):
        array = read_interface(value)
        return Description(value, array.address, array.dtype, array.shape, array.strides, True)
    values = value if isinstance(value, np.ndarray) else _as_array(value)
    return describe_numpy(values, _dtype_of_numpy(values))


def _as_array(value: Any) -> NDArray[Any]:
    try:
        speaks_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if speaks_only_dlpack else np.asanyarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise InvalidArgument(f"the {type(value).__name__} is not an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise WrongType(f"expected numbers or an array, but got a {type(value).__name__}")
    return array


def _dtype_of_numpy(array: NDArray[Any] | np.generic) -> str:
    """Refuses what no tensor can hold: strings, dates, and elements that are masked."""
    dtype = name_of(array.dtype)
    if type(array) is not np.ndarray and np.any(getattr(array, "mask", False)):
        raise InvalidArgument(
            "the array has masked elements, but a tensor has no mask; pass array.filled(value)"
        )
    return dtype


def describe_numpy(array: NDArray[Any], dtype: str) -> Description:
    width = array.itemsize
    if not (array.dtype.isnative and array.flags.aligned) or any(s % width for s in array.strides):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    strides = tuple(stride // width for stride in array.strides)
    # A view of its own, so that resizing the caller's array is refused while we read.
    return Description(array.view(np.ndarray), array.ctypes.data, dtype, array.shape, strides)


def check_plain(tensor: torch.Tensor) -> None:
    """Refuses a torch tensor that is not simply strided elements in memory."""
    if tensor.is_meta:
        raise InvalidArgument("the tensor is on the meta device, so it has no data")
    if tensor.is_quantized or tensor.is_nested or tensor.layout != sys.modules["torch"].strided:
        raise Unsupported("sparse, quantized and nested tensors must be made dense first")
    try:
        storage = tensor.untyped_storage()
        size = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError as error:
        raise Unsupported(f"this {type(tensor).__name__} has no memory of its own") from error
    last = tensor.numel() - 1
    if not tensor.is_contiguous():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and (tensor.storage_offset() + last + 1) * tensor.element_size() > size:
        raise InvalidArgument("the tensor reaches beyond its storage, which was freed or shrunk")


_name_of_torch = functools.cache(name_of)


def _describe_torch(tensor: torch.Tensor) -> Description:
    dtype = _name_of_torch(tensor.dtype)
    check_plain(tensor)
    # PyTorch sets up each op on first use, and a child that is forked meanwhile can never use it.
    with _imports.lock:
        tensor = tensor.detach()
    if not (tensor.is_cpu or tensor.is_cuda):
        tensor = tensor.cpu()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
        wait_for_torch(tensor.device)
    if tensor.data_ptr() % min(tensor.element_size(), 8):
        tensor = tensor.clone()
        wait_for_torch(tensor.device)
    return Description(
        tensor, tensor.data_ptr(), dtype, tuple(tensor.shape), tensor.stride(), tensor.is_cuda
    )
