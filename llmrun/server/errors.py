"""Protocol-independent errors. Each protocol adapter serializes them in its own format."""

import logging
import traceback
from asyncio import CancelledError

from llmrun.core.errors import ContextLengthError, Error, OutOfMemoryError

logger = logging.getLogger("llmrun.server")

_MAX_MESSAGE_LENGTH = 1000
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class APIError(Error):
    """An error with its HTTP status, the request field at fault, and a machine-readable code."""

    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE_LENGTH])
        self.status, self.param, self.code = status, param, code
        self.headers = dict(_HEADERS_BY_STATUS.get(status, {}))

    @classmethod
    def from_exception(cls, error: BaseException, default_status: int = 400) -> "APIError":
        """Convert any exception. `default_status` is for an `Error` of no more specific type."""
        match error:
            case APIError():
                return error
            case CancelledError():  # uvicorn cancels the handlers that outlast its shutdown timeout
                return ShutdownError()
            case ContextLengthError():
                return cls(str(error), code="context_length_exceeded")
            case OutOfMemoryError() | MemoryError():
                return cls(str(error) or "the server is out of memory", 503, code="out_of_memory")
            case Error():
                return cls(str(error), default_status)
        log_exception(error)
        return cls(f"internal error ({type(error).__name__}); see the server's log", 500)


class ShutdownError(APIError):
    def __init__(self) -> None:
        super().__init__("the server is shutting down", 503)


class ClientDisconnectedError(APIError):
    """Appears only in the access log, with nginx's status for this case."""

    def __init__(self) -> None:
        super().__init__("the client closed the connection", 499)


class QueueFullError(APIError):
    def __init__(self, limit: int, unit: str) -> None:
        message = f"the queue is full (its limit is {limit} {unit}); try again later"
        super().__init__(message, 429, code="queue_full")


def log_exception(error: BaseException) -> None:
    """Log the type and stack of an unexpected exception. Its message may quote a prompt."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    logger.error("Traceback (most recent call last):\n%s%s", stack, type(error).__name__)
