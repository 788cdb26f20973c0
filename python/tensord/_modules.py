"""Making a module's parameters and buffers views of a bundle."""

from __future__ import annotations

import torch

from tensord import _autograd
from tensord._arrays import tensors_of
from tensord._errors import InvalidArgument, WrongType


def load_into(module: torch.nn.Module, state: dict[str, torch.Tensor], strict: bool) -> None:
    if not isinstance(module, torch.nn.Module):
        raise WrongType(f"load_into takes a torch.nn.Module, not {type(module).__name__}")
    targets = dict(tensors_of(module))
    saved = module.state_dict(keep_vars=True)
    problems: dict[str, list[str]] = {}

    def report(kind: str, key: str) -> None:
        problems.setdefault(kind, []).append(key)

    plan: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for keys in _tied_groups(targets):
        source = next((state[key] for key in keys if key in state), None)
        for key in keys:
            target = targets[key]
            if source is None:
                if target.is_meta:
                    report("left on the meta device", key)
                elif strict and key in saved:
                    report("missing", key)
            elif source.shape != target.shape:
                report(
                    "of another shape", f"{key} is {list(source.shape)}, not {list(target.shape)}"
                )
            elif target.requires_grad and not (source.is_floating_point() or source.is_complex()):
                report("unable to require gradients", f"{key} is {source.dtype}")
            elif _needs_swap(target, source) and target._use_count() > 1:
                report("referred to from elsewhere", key)
            else:
                plan[id(target)] = target, source
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor) and value.is_meta and id(value) not in plan:
                report("left on the meta device", f"{prefix}.{name}".lstrip("."))
    for key in state if strict else ():
        if key not in targets:
            report("unexpected", key)
    if problems:
        lists = (
            f"{kind}: {', '.join(keys[:5])}{', ...' * (len(keys) > 5)}"
            for kind, keys in problems.items()
        )
        raise InvalidArgument(
            "load_into changed nothing, because of keys that are " + "; ".join(lists)
        )
    for target, source in plan.values():
        _rebind(target, source)


def _tied_groups(targets: dict[str, torch.Tensor]) -> list[list[str]]:
    """The keys of each tensor. Two objects that are the same view count as one."""
    groups: dict[object, list[str]] = {}
    for key, tensor in targets.items():
        identity: object = id(tensor)
        if tensor.layout == torch.strided and tensor.numel() > 0:
            view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
            identity = (tensor.untyped_storage()._cdata, *view)
        groups.setdefault(identity, []).append(key)
    return list(groups.values())


def _needs_swap(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Assigning to `.data` cannot change a tensor's kind, or take it off the meta device."""
    plain = all(t.layout == torch.strided and not t.is_quantized for t in (target, source))
    return not (plain and not target.is_meta)


def _rebind(target: torch.Tensor, source: torch.Tensor) -> None:
    if (target.dtype, target.device) != (source.dtype, source.device) or _needs_swap(
        target, source
    ):
        target.grad = None
    if not _needs_swap(target, source):
        target.data = source
        _autograd.watch(target)
        return
    # torch.utils.swap_tensors would refuse what has weak references, as an RNN's weights do.
    torch._C._swap_tensor_impl(target, source.detach().requires_grad_(target.requires_grad))
