"""PyTorch's own checkpoints. They are pickles, and are read so that none of their code runs."""

from __future__ import annotations

import contextlib
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from tensord import _native
from tensord._bundle import Bundle
from tensord._errors import Error, InvalidArgument, from_os
from tensord._native import Tensor
from tensord._state import Flattened

# torch.load and torch.save would import it later, when nothing holds back a fork.
with contextlib.suppress(ImportError):
    import torch.utils.serialization


def read(path: str, files: list[_native.Shard]) -> Flattened:
    """What the files hold that the library has chosen for the path."""
    state: Any = {}
    for file, keys in files:
        part = _unpickle(os.fsdecode(file))
        if not keys:
            state = {Path(path).stem: part} if isinstance(part, torch.Tensor) else part
        elif isinstance(part, dict):
            state.update(part)
    for file, keys in files:
        for key in keys:
            if key not in state:
                raise InvalidArgument(
                    f"the index puts {key!r} in {os.fsdecode(file)!r}, which lacks it"
                )
    return Flattened(state, lists_are_tensors=False)  # They are notes, and keep every digit.


def _unpickle(path: str) -> Any:
    try:
        # Only the zip format, which PyTorch has written since 1.6, can be mapped.
        return torch.load(
            path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
        )
    except Exception as error:  # A damaged pickle can raise anything.
        lines = str(error).strip().splitlines() or [type(error).__name__]
        cause = next((line for line in lines if "Unsupported global" in line), lines[0])
        raise InvalidArgument(
            f"it is damaged, or holds more than weights: {cause.strip()[:300]}"
        ) from None


def write(source: Bundle | Tensor, path: bytes) -> None:
    def fill(descriptor: int) -> None:
        try:
            with open(descriptor, "wb", closefd=False) as file, source.read():
                torch.save(_state_of(source), file)
        except Error:
            raise
        except (OSError, RuntimeError) as error:
            raise from_os(error) from None

    _native.replace_file(path, fill)


def _state_of(source: Bundle | Tensor) -> torch.Tensor | dict[str, torch.Tensor]:
    if isinstance(source, Tensor):
        view = source.torch()  # torch.save would write all of its storage.
        return view.clone() if view.nbytes < view.untyped_storage().nbytes() else view
    if source.metadata:
        keys = ", ".join(list(source.metadata)[:5])
        warnings.warn(
            f"a state dict has no place for metadata, so it is left out: {keys}", stacklevel=5
        )
    return source.torch()
