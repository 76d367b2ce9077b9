"""The status and message that a client gets for a failure, over HTTP and over gRPC."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from aiotf import Error, errors

logger = logging.getLogger("aiotf.serving")

_LONGEST_MESSAGE = 16 * 1024  # a graph's error may quote a whole input
# As in TF Serving. Any other error is 500.
_STATUSES: dict[int, tuple[type[Error], ...]] = {
    400: (errors.InvalidArgumentError, errors.FailedPreconditionError, errors.OutOfRangeError),
    401: (errors.UnauthenticatedError,),
    403: (errors.PermissionDeniedError,),
    404: (errors.NotFoundError,),
    409: (errors.AbortedError, errors.AlreadyExistsError),
    429: (errors.ResourceExhaustedError,),
    501: (errors.UnimplementedError,),
    503: (errors.ClosedError, errors.OverloadedError, errors.UnavailableError),
    504: (errors.DeadlineExceededError,),
}
# For the statuses whose gRPC code is not that of the error itself.
_CODES = {408: errors.DeadlineExceededError, 413: errors.ResourceExhaustedError, 503: errors.UnavailableError}


class HttpError(Exception):
    """A failure with an HTTP status, such as 413, that no class in `aiotf.errors` stands for."""

    def __init__(self, status: int, message: str, headers: Sequence[tuple[bytes, bytes]] = ()) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


class ErrorReply(NamedTuple):
    status: int
    grpc_code: int
    message: str


def describe_failure(error: Exception) -> ErrorReply:
    status, code, message = 500, errors.InternalError.code, str(error)
    if isinstance(error, HttpError):
        status = error.status
    elif isinstance(error, Error):
        status, code = next((status for status, kind in _STATUSES.items() if isinstance(error, kind)), 500), error.code
    else:
        logger.error("A request failed.", exc_info=error)
        message = "The server failed. Its log has the cause."
    _drop_tracebacks(error)
    message = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
    return ErrorReply(status, _CODES[status].code if status in _CODES else code, message)


def _drop_tracebacks(error: BaseException | None) -> None:
    """A traceback's frames hold the request's body, in a cycle that only the garbage collector would free."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        error = error.__context__
