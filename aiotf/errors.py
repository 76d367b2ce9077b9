"""Every exception that aiotf raises: one class per TensorFlow status code, and four of its own."""

from typing import ClassVar

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CancelledError",
    "ClosedError",
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "ForkError",
    "InternalError",
    "InvalidArgumentError",
    "LibraryError",
    "NotFoundError",
    "OutOfRangeError",
    "OverloadedError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
]


class Error(Exception):
    """The base of all aiotf errors. `code` is the TensorFlow status code that fits it."""

    code: ClassVar[int] = 2


class CancelledError(Error):
    """TensorFlow cancelled an op, such as an enqueue on a closed queue. Not a task's cancellation."""

    code = 1


class UnknownError(Error):
    """TensorFlow gave no more specific code."""

    code = 2


class InvalidArgumentError(Error, ValueError):
    """An input, attribute or setting is wrong."""

    code = 3


class DeadlineExceededError(Error, TimeoutError):
    """The call's timeout ran out."""

    code = 4


class NotFoundError(Error):
    """A file, name, op or kernel does not exist."""

    code = 5


class AlreadyExistsError(Error):
    """Something that was to be created exists."""

    code = 6


class PermissionDeniedError(Error):
    """The process may not do that."""

    code = 7


class ResourceExhaustedError(Error):
    """Memory or another resource ran out."""

    code = 8


class FailedPreconditionError(Error):
    """The state is wrong for the call, as with an uninitialized variable."""

    code = 9


class AbortedError(Error):
    """A concurrent action, such as a restart of a remote worker, ended the call."""

    code = 10


class OutOfRangeError(Error):
    """An op read past the end of its input, as on a closed and empty queue."""

    code = 11


class UnimplementedError(Error):
    """TensorFlow or aiotf does not support that."""

    code = 12


class InternalError(Error):
    """An invariant of TensorFlow is broken."""

    code = 13


class UnavailableError(Error):
    """A remote worker cannot be reached."""

    code = 14


class DataLossError(Error):
    """A file is damaged."""

    code = 15


class UnauthenticatedError(Error):
    """Credentials are missing or wrong."""

    code = 16


# Taken here, while the only subclasses are TensorFlow's.
_BY_CODE = {error.code: error for error in Error.__subclasses__()}


class ClosedError(Error):
    """The object is closed or closing."""

    code = 9


class OverloadedError(Error):
    """The executor's queue is full. The call was not run, and may be tried again."""

    code = 14


class ForkError(Error):
    """The process was forked from one that had used TensorFlow."""

    code = 9


class LibraryError(Error):
    """TensorFlow's library is missing, broken or too old."""

    code = 9


class UnknownNameError(NotFoundError, KeyError):
    """A failed lookup by name: `except KeyError` catches it, as it would for any `mapping[name]`."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


def from_status(code: int, message: str) -> Error:
    return _BY_CODE.get(code, UnknownError)(message)
