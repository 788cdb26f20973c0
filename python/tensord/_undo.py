"""Putting a module back as it was, after its own loading code has run on it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.nn import Module


class Undo:
    """Remembers a module's attributes and extra state, and which memory its tensors have.

    It copies no tensor until before_writing() names it. Leaving its `with` block by an exception
    puts everything back.
    """

    def __init__(self, module: Module, tensors: Iterable[torch.Tensor]) -> None:
        parts = list(module.modules())
        tables = [t for p in parts for t in (vars(p), p._parameters, p._buffers, p._modules)]
        self._steps: list[Callable[[], object]] = [
            partial(_restore_tables, [(table, dict(table.items())) for table in tables]),
            *(
                partial(part.set_extra_state, copy.deepcopy(part.get_extra_state()))
                for part in parts
                if _has_extra_state(type(part))
            ),
            *(partial(_restore_tensor, tensor, type(tensor), tensor.data) for tensor in tensors),
        ]

    def add(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def before_writing(self, tensor: torch.Tensor) -> None:
        memory = tensor.data  # It stays with this memory, whatever becomes of the tensor.
        self.add(partial(memory.copy_, memory.clone()))

    def __enter__(self) -> Undo:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None:
            return
        with contextlib.ExitStack() as stack:  # In reverse, and all of them even if one raises.
            for step in self._steps:
                stack.callback(step)


def _has_extra_state(kind: type[Module]) -> bool:
    return (
        kind.get_extra_state is not Module.get_extra_state
        and kind.set_extra_state is not Module.set_extra_state
    )


def _restore_tables(tables: list[tuple[Any, dict[str, object]]]) -> None:
    for table, entries in tables:
        for name, value in entries.items():
            table[name] = value
        for name in [name for name, _ in table.items() if name not in entries]:
            del table[name]


def _restore_tensor(tensor: torch.Tensor, kind: type[torch.Tensor], data: torch.Tensor) -> None:
    if type(data) is torch.Tensor and data.layout == torch.strided and not data.is_quantized:
        tensor.data = data
    tensor.__class__ = kind  # A lazy parameter changes its class.
