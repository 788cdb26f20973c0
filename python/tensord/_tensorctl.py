"""The program that tensorctl runs to load or save one of PyTorch's checkpoints."""

import json
import sys
import warnings

import torch  # noqa: F401  (tensorctl tells by the ImportError what to install)

from tensord import Error, connect


def main(verb: str, socket: str, name: str, path: str, keywords: str = "{}", *skip: str) -> None:
    """Prints the version, or the reason for a failure. `keywords` are load()'s, in JSON."""
    warnings.showwarning = lambda message, *_, **__: print(
        f"tensorctl: warning: {message}", file=sys.stderr
    )
    try:
        store = connect(socket)
        if verb == "load":
            print(store.load(name, path, skip=skip, **json.loads(keywords)), end="")
        else:
            store.save(name, path, format="pytorch")
    except Error as error:
        print(error, end="")
        sys.exit(1)
