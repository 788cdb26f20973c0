"""from_pretrained: a model of transformers whose weights are in the store."""

from __future__ import annotations

import importlib
import os
from typing import Any

from tensord import _imports
from tensord._errors import Unsupported, WrongType, context
from tensord._store import Store, connect

LEAST_TRANSFORMERS = (5, 20)


def from_pretrained(
    cls: Any, name: str | os.PathLike[str], /, *args: Any, store: Store | None = None, **kwargs: Any
) -> Any:
    """cls.from_pretrained(name, ...), with one copy of the weights for all processes.

    The first caller loads them into the store, by default that of connect(), while the others
    wait. Each model is copy-on-write on its own. A class without that method, such as
    SentenceTransformer, is called instead. What cannot be shared is Unsupported.
    """
    if not isinstance(cls, type):
        raise WrongType(
            "from_pretrained takes a class first, such as transformers.AutoModel, not "
            f"{type(cls).__name__}"
        )
    if not isinstance(name, str | os.PathLike):
        raise WrongType(f"the name must be a model's id or folder, not {type(name).__name__}")
    if not isinstance(store, Store | None):
        raise WrongType(f"store must be a tensord.Store, not {type(store).__name__}")
    version = _require_transformers()
    try:
        with _imports.lock:
            from tensord import _transformers
    except (AttributeError, ImportError) as error:
        raise Unsupported(
            f"from_pretrained does not know the loader of transformers {version} ({error}); "
            "upgrade tensord, or use an earlier transformers"
        ) from error

    load = getattr(cls, "from_pretrained", cls)
    with context(f"from_pretrained {os.fspath(name)!r}"):
        return _transformers.run_sharing(
            lambda: load(name, *args, **kwargs), connect() if store is None else store
        )


def _require_transformers() -> str:
    """Imports its loader, and returns its version. Like require_torch, not for under the lock."""
    _imports.require_torch("from_pretrained")
    try:
        version: str = importlib.import_module("transformers").__version__
    except ImportError as error:
        raise Unsupported(f"from_pretrained needs transformers: {error}") from error
    if tuple(map(int, version.split(".")[:2])) < LEAST_TRANSFORMERS:
        least = ".".join(map(str, LEAST_TRANSFORMERS))
        raise Unsupported(f"from_pretrained needs transformers {least} or later, not {version}")
    importlib.import_module("transformers.modeling_utils")
    return version
