"""The errors. Each derives from Error and from the built-in that Python code would expect."""

import contextlib
import errno
from collections.abc import Iterator


class Error(Exception):
    """The base of every error that tensord raises."""


class NotFound(Error, KeyError):
    """No tensor has the name, or a pickled tensor has been freed."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would quote the message.


class AlreadyExists(Error):
    """The name is taken."""


class InvalidArgument(Error, ValueError):
    """A bad name, type, shape, dtype or range. Nothing was changed."""


class WrongType(InvalidArgument, TypeError):
    """The InvalidArgument that Python would call a TypeError."""


class OutOfRange(InvalidArgument, IndexError):
    """The InvalidArgument that Python would call an IndexError."""


class OutOfMemory(Error, MemoryError):
    """The store, or a limit of the process, is exhausted."""


class Timeout(Error, TimeoutError):
    """A lock, a name, a version or the daemon did not come in time."""


class Unavailable(Error, ConnectionError):
    """No daemon answers, or the memory behind a name is damaged."""


class PermissionDenied(Error, PermissionError):
    """The tensor is read-only, or the daemon does not admit this user."""


class Unsupported(Error, NotImplementedError):
    """A device, dtype or operation that tensord does not have."""


class Conflict(Error):
    """A condition on the version did not hold."""


class Torn(Error):
    """A process died while writing the tensor, so its data may be half-written."""


class Closed(Error):
    """The other end has finished."""


def from_os(error: Exception) -> Error:
    """Ours for a failure to write to an open file."""
    is_full = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return (OutOfMemory if is_full else Unavailable)(str(error))


@contextlib.contextmanager
def context(text: str) -> Iterator[None]:
    """Puts the text before the message of any of our errors that leaves the block."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{text}: {error}") from None
