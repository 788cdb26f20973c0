"""The program that tensorctl runs to load or save a file that needs PyTorch or pyarrow."""

import json
import sys
import warnings

from tensord import Error, connect


def main(verb: str, socket: str, name: str, path: str, keywords: str = "{}", *skip: str) -> None:
    """Prints the version, or the reason for a failure. `keywords` are the method's, in JSON."""
    warnings.showwarning = lambda message, *_, **__: print(
        f"tensorctl: warning: {message}", file=sys.stderr
    )
    try:
        store = connect(socket)
        if verb == "load":
            print(store.load(name, path, skip=skip, **json.loads(keywords)), end="")
        else:
            store.save(name, path, **json.loads(keywords))
    except Error as error:
        print(error, end="")
        sys.exit(1)
