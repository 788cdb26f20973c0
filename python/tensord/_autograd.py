"""Making autograd notice ops on the torch tensors that torch() did not make. See src/autograd.h."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tensord import _native

with torch.inference_mode(False):
    _EMPTY = torch.empty(0, device="cpu")


def watch(tensor: torch.Tensor) -> None:
    """Has our ops count as writes to it, if it is over our memory."""
    if tensor.is_inference() or tensor.is_quantized:
        return
    try:
        storage = tensor.untyped_storage()
        export = _native.find_export(storage.data_ptr())
    except RuntimeError:  # It is sparse, or a wrapper.
        return
    if export is not None:
        holder = torch.Tensor.detach(tensor)
        holder.data = _EMPTY
        _native.hold_counter(storage, export.storage, tensor._cdata, holder)


def rebuild_watched(
    rebuild: Callable[..., torch.Tensor], arguments: tuple[Any, ...]
) -> torch.Tensor:
    """Unpickles. Its name is in the pickles."""
    tensor = rebuild(*arguments)
    watch(tensor)
    return tensor
