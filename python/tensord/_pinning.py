"""pin_memory(), which PyTorch's DataLoader also calls on whatever has such a method."""

import sys
import warnings
from collections.abc import Callable

from tensord._errors import Error


def pin(register: Callable[[], None]) -> None:
    """Call it straight from a pin_memory method. For a DataLoader, a failure is only a warning.

    Its accelerator need not be CUDA's, and a batch that is not pinned is merely slower.
    """
    try:
        register()
    except Error as error:
        caller = sys._getframe(1).f_back
        if not caller or caller.f_globals.get("__name__") != "torch.utils.data._utils.pin_memory":
            raise
        # Without the name, so that Python shows it once.
        reason = str(error).partition(": ")[2]
        warnings.warn(f"tensord leaves a batch unpinned: {reason}", RuntimeWarning, stacklevel=3)
