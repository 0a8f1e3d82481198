"""Errors, in the shape that each API's clients understand."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass

from starlette.responses import Response

from ds4mlx.errors import ContextError, Error, InputError, ResourceError
from ds4mlx.images.decoding import UnusableImage
from ds4mlx.text.attachments import UnreadableAttachment

log = logging.getLogger("ds4mlx.server")

_QUOTED = 300  # characters at each end of a long message
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


@dataclass
class ApiError(Exception):
    """A failed request, with its HTTP status."""

    status: int
    message: str
    code: str | None = None

    def __post_init__(self) -> None:
        # A message may quote the request, and is logged: keep it to one short line.
        if len(self.message) > 2 * _QUOTED:
            self.message = f"{self.message[:_QUOTED]} ... {self.message[-_QUOTED:]}"
        self.message = " ".join(self.message.split())

    def response(self, path: str) -> Response:
        headers = {"retry-after": "5"} if self.status == 429 else None
        return Response(json.dumps(self.document(path)), self.status, headers, "application/json")

    def document(self, path: str) -> dict:
        error = {"type": _KINDS.get(self.status, "invalid_request_error"), "message": self.message}
        if "/messages" in path:
            return {"type": "error", "error": error}
        return {"error": error | {"param": None, "code": self.code}}


def report(error: BaseException, path: str) -> ApiError:
    """Log why a request has failed, since agents often hide that from their user, and return what the client hears."""
    failure = _api_error(error)
    if failure.status == 500:
        log.error("%s failed: %s", path, error, exc_info=None if isinstance(error, Error) else error)
    else:
        log.info("%s: refused: %.300s", path, failure.message)
    return failure


def _api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        # Claude Code joins the next message to a refused one, and takes the attachment out only on reading these words.
        case UnusableImage():
            return ApiError(400, f"Could not process image. {error}")
        case UnreadableAttachment():
            return ApiError(400, f"Could not process PDF, audio or video. {error}")
        case ContextError():
            return ApiError(400, str(error), "context_length_exceeded")
        case InputError():
            return ApiError(400, str(error))
        case RecursionError():
            return ApiError(400, "The request is nested too deeply.")
        case ResourceError():
            return ApiError(500, str(error), "insufficient_resources")
        case Error():
            return ApiError(500, str(error))
    return ApiError(500, "ds4mlx failed. The server's log has the details.")
