"""Describing NumPy arrays, torch tensors and lists to the library, with a copy only if need be."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np

from tensord._cuda import read_interface
from tensord._dtypes import NOT_IN_NUMPY, name_of
from tensord._errors import InvalidArgument, Unsupported, WrongType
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


def as_number(value: Any) -> object:
    """A NumPy number, or a tensor without dimensions, as Python's. Anything else as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def describe(value: object, wanted: str | None, exactly: bool = False) -> Tensor | Description:
    """Any array-like. A list has no dtype, so it gets PyTorch's default for its kind of number.

    That is unless `wanted` is more precise, or `exactly` is set and it is of a kind that will do.
    """
    if isinstance(value, Tensor):
        return value
    return _describe_foreign(value, wanted, exactly)


def describe_message(value: Any, dtype: str) -> Tensor | Description:
    """What is copied into a slot of that dtype. A list takes the dtype if its numbers will do."""
    return describe(value.tensor if isinstance(value, Message) else value, dtype, True)


def describe_operand(value: object, dtype: str, copy: bool) -> object:
    """The operand of an op on a tensor of that dtype, as a Description or a Python number."""
    if isinstance(value, np.generic):
        name_of(value.dtype)  # Refuses strings and dates.
        return value.item()
    if copy:
        value = value.clone() if is_torch(value) else np.array(value)
    return _describe_foreign(value, dtype, False)


def _describe_foreign(value: object, wanted: str | None, exactly: bool) -> Description:
    if is_torch(value):
        return _describe_torch(value)
    if type(value) in (bool, int, float, complex) or isinstance(value, list | tuple | range):
        return _describe_list(value, wanted, exactly)
    if hasattr(value, "__cuda_array_interface__"):
        array = read_interface(value)
        return Description(value, array.address, array.dtype, array.shape, array.strides, True)
    if not isinstance(value, np.ndarray):
        value = _as_array(value)
    return _describe_numpy(value)


def _as_array(value: Any) -> NDArray[Any]:
    try:
        speaks_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if speaks_only_dlpack else np.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise InvalidArgument(f"the {type(value).__name__} is not an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise WrongType(
            f"expected numbers of up to 64 bits, or an array, but got a {type(value).__name__}"
        )
    return array


def _describe_list(value: object, wanted: str | None, exactly: bool) -> Description:
    array = _as_array(value)
    if array.dtype.kind == "f" and wanted == "uint64":
        # NumPy makes floats of a mixture of integers above and below 2**63.
        items = np.array(value, dtype=object)
        if all(type(item) is int and item >= 0 for item in items.flat):
            array = items.astype(np.uint64)
    if exactly and wanted is not None and wanted not in NOT_IN_NUMPY:
        kinds = "buifc" if np.dtype(wanted).kind != "u" else "biufc"
        if array.size == 0 or kinds.index(array.dtype.kind) <= kinds.index(np.dtype(wanted).kind):
            return _describe_numpy(array.astype(wanted))
    # Floats on their way to an integer tensor keep their precision too.
    if wanted is None or wanted in ("float16", "float32", "complex64", *NOT_IN_NUMPY):
        narrow = {"float64": np.float32, "complex128": np.complex64}.get(array.dtype.name)
        if narrow is not None:
            with np.errstate(over="ignore"):
                array = array.astype(narrow)
    return _describe_numpy(array)


def _describe_numpy(array: NDArray[Any]) -> Description:
    dtype = name_of(array.dtype)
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
    if tensor.is_quantized or tensor.is_nested or str(tensor.layout) != "torch.strided":
        raise Unsupported("sparse, quantized and nested tensors must be made dense first")
    try:
        storage = tensor.untyped_storage()
        size = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError as error:
        raise Unsupported(f"this {type(tensor).__name__} has no memory of its own") from error
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and (tensor.storage_offset() + last + 1) * tensor.element_size() > size:
        raise InvalidArgument("the tensor reaches beyond its storage, which was freed or shrunk")


def _describe_torch(tensor: torch.Tensor) -> Description:
    dtype = name_of(tensor.dtype)
    check_plain(tensor)
    tensor = (tensor if tensor.is_cuda else tensor.cpu()).detach().resolve_conj().resolve_neg()
    if tensor.data_ptr() % min(tensor.element_size(), 8):
        tensor = tensor.clone()
    return Description(
        tensor, tensor.data_ptr(), dtype, tuple(tensor.shape), tensor.stride(), tensor.is_cuda
    )
