"""The program that tensorctl runs to load or save one of PyTorch's checkpoints."""

import sys
import warnings

import torch  # noqa: F401  (tensorctl tells by the ImportError what to install)

from tensord import Error, connect


def main(
    verb: str,
    socket: str,
    name: str,
    path: str,
    device: str = "cpu",
    dtype: str = "",
    sharing: str = "",
    atomic: str = "",
    undo_bytes: str = "",
    *skip: str,
) -> None:
    """Prints the version, or the reason for a failure."""
    warnings.showwarning = lambda message, *_, **__: print(
        f"tensorctl: warning: {message}", file=sys.stderr
    )
    try:
        store = connect(socket)
        if verb == "load":
            print(
                store.load(
                    name,
                    path,
                    dtype=dtype or None,
                    device=device,
                    cuda_sharing=sharing or None,
                    skip=skip,
                    atomic=bool(atomic),
                    undo_bytes=undo_bytes or None,
                ),
                end="",
            )
        else:
            store.save(name, path, format="pytorch")
    except Error as error:
        print(error, end="")
        sys.exit(1)
