"""The name under which a model's weights are cached: a digest of all that decides their values."""

from __future__ import annotations

import enum
import hashlib
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from tensord._errors import Unsupported

_FORMAT = 1  # Of the bundle. A release with another then caches beside this one.
_LIBRARIES = ("torch", "transformers", "safetensors")
_PLAIN = (type(None), bool, int, float, str, bytes, range, torch.dtype, torch.device, enum.Enum)
_PROVENANCE = ("_name_or_path", "_commit_hash")  # The files speak for themselves.
_SECOND = 10**9


class Stamp(NamedTuple):
    """What changes with a file. Its path and its device's number differ between containers."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # Unlike the other time, no program can set it back.


def stamps_of(files: Sequence[str]) -> list[Stamp | None]:
    """None for a file that has gone."""
    return [_stamp_of(file) for file in files]


def _stamp_of(file: str) -> Stamp | None:
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def wait_until_changes_show(stamps: Sequence[Stamp | None]) -> None:
    """Files are dated by a coarse clock, so a second write within its tick changes no stamp."""
    for stamp in filter(None, stamps):
        tick = _SECOND // 50 if stamp.changed_ns % _SECOND else 2 * _SECOND
        if abs(age := time.time_ns() - stamp.changed_ns) < tick:
            time.sleep((tick - age) / _SECOND)


def name_for(
    model: Any, empty: Mapping[str, torch.Tensor], options: Any, stamps: Sequence[Stamp | None]
) -> str:
    """Of a model that has been built but not loaded, its tensors, and its LoadStateDictConfig.

    The caller's arguments count by what transformers has made of them. So two ways of asking for
    the same weights share them, and two classes of one name but with other tensors do not.
    """
    parts = (
        _FORMAT,
        [str(sys.modules[library].__version__) for library in _LIBRARIES],
        type(model).__qualname__,
        model.base_model_prefix,
        [(key, tensor.shape, tensor.dtype) for key, tensor in empty.items()],
        list(model.state_dict(keep_vars=True)),
        _describe(model.config, "config"),
        _describe(options.weight_mapping, "the conversions of its weights"),
        sorted(options.dtype_plan.items()),  # It has the order of a set.
        (options.dtype, options.weights_only, options.disable_mmap),
        stamps,
    )
    digest = hashlib.sha256(ascii(parts).encode()).hexdigest()
    return f"pretrained/{type(model).__name__[:50]}/{digest[:32]}"


def _describe(value: Any, where: str) -> object:
    """What has the same repr in every process for an equal value, and another for any other."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        return [_describe(item, where) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe(item, where)) for item in value)
    if isinstance(value, Mapping):
        return [(_describe(k, where), _describe(v, f"{where}.{k}")) for k, v in value.items()]
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    kind = type(value)
    if isinstance(value, PreTrainedConfig) or kind.__module__.startswith("transformers."):
        slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
        names = sorted({*slots, *getattr(value, "__dict__", ())}.difference(_PROVENANCE))
        fields = {name: getattr(value, name, None) for name in names}
        return kind.__qualname__, _describe(fields, where)
    raise Unsupported(
        f"{where} has a {kind.__name__}, which cannot be compared with another process's; give "
        "plain values, or set it after loading"
    )
