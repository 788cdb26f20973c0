"""Whether two models are the same in everything that can be seen of them."""

import enum
import functools
import re
import types

import torch

OF_CODE = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    torch._ops.OpOverloadPacket,
)
PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, enum.Enum, re.Pattern)


def assert_alike(ours, theirs):
    """Every attribute at every depth, every bit of every tensor, and which objects are one."""
    _compare(ours, theirs, "model", {}, {})


def _compare(ours, theirs, path, partners, seen):
    if isinstance(ours, types.FunctionType):  # Each construction may define its own.
        assert ours.__code__ is theirs.__code__, path
        return
    assert str(type(ours)) == str(type(theirs)), path  # A parametrized module has its own class.
    if isinstance(ours, (*PLAIN, *OF_CODE, set, frozenset)):
        assert ours == theirs or (ours != ours and theirs != theirs), path
        return
    if isinstance(ours, torch.Tensor | torch.nn.Module):
        assert partners.setdefault(id(ours), theirs) is theirs, f"{path} is tied only in ours"
        assert partners.setdefault(id(theirs), ours) is ours, f"{path} is tied only in theirs"
    if (id(ours), id(theirs)) in seen:
        return
    seen[id(ours), id(theirs)] = ours, theirs
    if isinstance(ours, torch.Tensor):
        assert _form_of(ours) == _form_of(theirs), path
        assert torch.equal(_bits_of(ours), _bits_of(theirs)), path
    if "_hooks" in path.rpartition(".")[2] and isinstance(ours, dict):  # Keyed by serial numbers.
        ours, theirs = list(ours.values()), list(theirs.values())
    parts, their_parts = _parts_of(ours), _parts_of(theirs)
    assert list(parts) == list(their_parts), path
    for name, part in parts.items():
        _compare(part, their_parts[name], f"{path}.{name}", partners, seen)


def _form_of(tensor):
    flags = tensor.requires_grad, tensor.is_leaf, tensor.is_inference()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.data_ptr() % 64, flags


def _bits_of(tensor):
    return tensor.detach().flatten().contiguous().view(torch.uint8)


def _parts_of(value):
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"func": value.__func__, "self": value.__self__}
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    names = {*slots, *getattr(value, "__dict__", ())} - {"__weakref__", "__dict__"}
    return {name: getattr(value, name, None) for name in sorted(names)}
