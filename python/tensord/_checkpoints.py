"""PyTorch's own checkpoints. They are pickles, and are read so that none of their code runs."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from tensord._bundle import Bundle
from tensord._errors import Error, InvalidArgument, NotFound, from_os
from tensord._state import Flattened
from tensord._store import Store, connect


def load(
    store: Store, name: str, file: str, dtype: str | None, device: str, sharing: str | None
) -> int:
    path = Path(file)
    try:
        state = _read(path)
        state = {path.stem: state} if isinstance(state, torch.Tensor) else state
        flat = Flattened(state, lists_are_tensors=False)  # They are notes, and keep every digit.
        return store._publish(name, flat, None, None, dtype, device, sharing)
    except Error as error:
        raise type(error)(f"load {name!r}: {str(path)!r}: {error}") from None


def _read(path: Path) -> Any:
    if path.is_dir():
        path = next(path.glob("*.bin.index.json"), None) or next(path.glob("*pytorch_model.bin"))
    if not path.name.lower().endswith(".bin.index.json"):
        return _unpickle(path)
    try:
        files = json.loads(path.read_bytes())["weight_map"]
        shards = sorted({Path(file) for file in files.values()})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InvalidArgument("it is not a checkpoint's index") from None
    state: dict[str, Any] = {}
    for shard in shards:
        if shard.is_absolute() or ".." in shard.parts:
            raise InvalidArgument(f"the shard {str(shard)!r} is outside the index's folder")
        if not (path.parent / shard).is_file():
            raise NotFound(f"the shard {str(shard)!r} is missing")
        part = _unpickle(path.parent / shard)
        state.update(part if isinstance(part, dict) else {})
    for key in files.keys() - state.keys():
        raise InvalidArgument(f"the index puts {key!r} in {files[key]!r}, which lacks it")
    return state


def _unpickle(path: Path) -> Any:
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


def save(store: Store, name: str, destination: str) -> None:
    is_bundle = isinstance(name, str) and any(
        e.kind == "bundle" and e.name == name for e in store.list(name)
    )
    source = store.bundle(name) if is_bundle else store.open(name, readonly=True)
    path = Path(destination).resolve()
    temporary = path.with_name(f".tensord-{secrets.token_hex(8)}")
    try:
        with open(temporary, "xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            with source.read():
                torch.save(
                    _state_of(source) if isinstance(source, Bundle) else _compact(source.torch()),
                    file,
                )
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except (OSError, RuntimeError) as error:
        if isinstance(error, Error):
            raise
        raise from_os(error, f"save {name!r}: {str(path)!r}") from None
    finally:
        temporary.unlink(missing_ok=True)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """torch.save writes a view's whole storage."""
    return tensor.clone() if tensor.nbytes < tensor.untyped_storage().nbytes() else tensor


def _state_of(bundle: Bundle) -> dict[str, torch.Tensor]:
    if bundle.metadata:
        keys = ", ".join(list(bundle.metadata)[:5])
        warnings.warn(
            f"a state dict has no place for metadata, so it is left out: {keys}", stacklevel=4
        )
    return bundle.torch()


def main(
    verb: str,
    socket: str,
    name: str,
    path: str,
    device: str = "cpu",
    dtype: str = "",
    sharing: str = "",
) -> None:
    """For tensorctl. Prints the version, or the reason for a failure."""
    warnings.showwarning = lambda message, *_, **__: print(
        f"tensorctl: warning: {message}", file=sys.stderr
    )
    try:
        store = connect(socket)
        if verb == "load":
            print(
                store.load(
                    name, path, dtype=dtype or None, device=device, cuda_sharing=sharing or None
                ),
                end="",
            )
        else:
            store.save(name, path)
    except Error as error:
        print(error, end="")
        sys.exit(1)
