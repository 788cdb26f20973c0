"""store["name"], and what IPython offers between the brackets."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tensord import _reports
from tensord._errors import Error, InvalidArgument, PermissionDenied, WrongType

if TYPE_CHECKING:
    from tensord._bundle import Bundle
    from tensord._channel import Channel
    from tensord._native import Tensor
    from tensord._store import Store
    from tensord._table import Table

_MOST_COMPLETIONS = 2000


def item(store: Store, name: str) -> Tensor | Bundle | Channel | Table:
    if not isinstance(name, str):
        raise WrongType(f"a store is indexed by a name, not by {type(name).__name__}")
    if ":" in name:
        try:
            return store.open(name)
        except PermissionDenied:  # Its bundle is sealed.
            return store.open(name, readonly=True)
    kind = kind_of(store, name)
    while True:
        try:
            if kind == "bundle":
                return store.bundle(name)
            if kind == "table":
                return store.table(name)
            return store.channel(name) if kind == "channel" else store.open(name)
        except InvalidArgument:
            before, kind = kind, kind_of(store, name)
            if kind == before:  # Otherwise the name has just been given to another kind.
                raise


def _entry(store: Store, name: str) -> _reports.Entry | None:
    first = _reports.entries(store._connection, name, limit=1)
    return first[0] if first and first[0].name == name else None


def kind_of(store: Store, name: str) -> str | None:
    entry = _entry(store, name)
    return entry.kind if entry else None


def complete_names(store: Store) -> list[str]:
    """After "NAME:" they are its members', unless that would read it back from disk."""
    name, colon, start = _typed().partition(":")
    with contextlib.suppress(Error):
        if not colon:
            return [row[0] for row in store._connection.list(name, _MOST_COMPLETIONS)]
        entry = _entry(store, name)
        if entry and entry.kind == "bundle" and not entry.only_on_disk:
            return [f"{name}:{key}" for key in _starting_with(start, store.bundle(name))]
    return []


def complete_keys(bundle: Bundle) -> list[str]:
    return _starting_with(_typed(), bundle)


def _starting_with(start: str, keys: Iterable[str]) -> list[str]:
    return [*itertools.islice((key for key in keys if key.startswith(start)), _MOST_COMPLETIONS)]


def _typed() -> str:
    """The string that is open before the cursor.

    IPython asks for every key and filters them itself, but there may be millions. So we look.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    line = getattr(getattr(shell, "Completer", None), "text_until_cursor", "")
    typed = re.search(r"""\[\s*(?:"([^"\\]*)|'([^'\\]*))$""", line)
    return (typed[1] or typed[2] or "") if typed else ""
