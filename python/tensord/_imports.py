"""Imports that are put off until first use, made safe beside fork.

A child that is forked while another thread imports a module waits for that module for ever. So an
import inside a function is made under `lock`, and one that needs PyTorch after `require_torch`.
"""

import contextlib
import functools
import os
import sys
from _thread import RLock  # Importing threading would add a millisecond to `import tensord`.

from tensord._errors import Unsupported

# As in pyproject.toml.
LEAST_TORCH = (2, 4)
LEAST_PYARROW = 18

lock = RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@functools.cache
def require_torch(what: str) -> None:
    """Imports PyTorch, or raises Unsupported if it is missing or too old. Not for under `lock`.

    By the time that a fork waits for `lock`, it may hold the lock of `logging`, which PyTorch's
    import takes. So it waits for this import earlier, in an audit hook.
    """
    if "torch" not in sys.modules:
        _watch_forks("torch")
    try:
        import torch
    except ImportError as error:
        raise Unsupported(f"{what} needs PyTorch: {error}") from error
    if torch_version() < LEAST_TORCH:
        least = ".".join(map(str, LEAST_TORCH))
        raise Unsupported(f"{what} needs PyTorch {least} or later, not {torch.__version__}")


@functools.cache
def require_pyarrow() -> None:
    """Imports pyarrow, or raises Unsupported. Not for under `lock`, likewise."""
    if "pyarrow" not in sys.modules:
        _watch_forks("pyarrow")
    try:
        import pyarrow
    except ImportError as error:
        raise Unsupported(f"Arrow and Parquet need pyarrow: {error}") from error
    if int(pyarrow.__version__.partition(".")[0]) < LEAST_PYARROW:
        raise Unsupported(
            f"tensord needs pyarrow {LEAST_PYARROW} or later, not {pyarrow.__version__}"
        )


def torch_version() -> tuple[int, ...]:
    """Major and minor, of the PyTorch that has been imported."""
    return tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))


def import_torch_hooks() -> None:
    """For the native module, before it hands out memory that PyTorch, of any version, may get."""
    import torch  # noqa: F401  (Another thread may be importing it, so not under `lock`.)

    with lock:
        from tensord import _torch  # noqa: F401


@functools.cache
def _watch_forks(package: str) -> None:
    def finish_importing(event: str, _arguments: object) -> None:
        if event in ("os.fork", "os.forkpty"):
            with contextlib.suppress(Exception):  # The thread that wanted it is told.
                __import__(package)

    sys.addaudithook(finish_importing)
