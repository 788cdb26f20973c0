#!python
"""Installed as both `tensord` and `tensorctl`: becomes the program of that name in the package."""

import importlib.util
import os
import signal
import sys


def main() -> None:
    # Found, not imported: that would load NumPy.
    spec = importlib.util.find_spec("tensord")
    if spec is None or spec.origin is None:
        sys.exit("the package tensord is not installed for this Python")
    name = "@PROGRAM@"
    os.environ.setdefault("TENSORD_PYTHON", sys.executable)  # For PyTorch's checkpoints.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    os.execv(os.path.join(os.path.dirname(spec.origin), "bin", name), [name, *sys.argv[1:]])


if __name__ == "__main__":
    main()
