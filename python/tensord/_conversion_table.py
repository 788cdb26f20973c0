"""Building transformers' table of weight conversions without making its entries.

A process's first from_pretrained builds the table for every architecture, and so compiles a
thousand regular expressions. That takes longer than all the rest of attaching to a model, which
needs a few. Entries leave the table only as deep copies, so each can be made when it is copied.
"""

import copy
import functools
import types
from typing import Any

from transformers import conversion_mapping


class _Entry:
    __slots__ = ("_make",)

    def __init__(self, kind: type, /, *args: Any, **kwargs: Any) -> None:
        self._make = functools.partial(kind, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The builder derives a few entries from others."""
        return getattr(copy.deepcopy(self), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        return copy.deepcopy(self._make, memo)()


def build() -> None:
    """Runs their builder, with _Entry in place of its two commonest classes."""
    names = vars(conversion_mapping)
    if names.get("_checkpoint_conversion_mapping_cache", "kept elsewhere") is None:
        kinds = ("WeightRenaming", "WeightConverter")
        lazy = {kind: functools.partial(_Entry, names[kind]) for kind in kinds}
        code = names["_build_checkpoint_conversion_mapping"].__code__
        names["_checkpoint_conversion_mapping_cache"] = types.FunctionType(code, names | lazy)()
