"""Errors, in the shape that each API's clients understand."""

from __future__ import annotations

import json
from dataclasses import dataclass

from starlette.responses import Response

from ds4mlx.errors import ContextError, Error, InputError
from ds4mlx.images.decoding import UnusableImage
from ds4mlx.text.attachments import UnreadableAttachment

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

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        # Claude Code joins the next message to a refused one, and takes the attachment out only on reading these words.
        if isinstance(error, UnusableImage):
            return cls(400, f"Could not process image. {error}")
        if isinstance(error, UnreadableAttachment):
            return cls(400, f"Could not process PDF, audio or video. {error}")
        if isinstance(error, InputError):
            return cls(400, str(error), "context_length_exceeded" if isinstance(error, ContextError) else None)
        return cls(500, str(error) if isinstance(error, Error) else "ds4mlx failed. The server's log has the details.")

    def response(self, path: str) -> Response:
        headers = {"retry-after": "5"} if self.status == 429 else None
        return Response(json.dumps(self.document(path)), self.status, headers, "application/json")

    def document(self, path: str) -> dict:
        error = {"type": _KINDS.get(self.status, "invalid_request_error"), "message": self.message}
        if "/messages" in path:
            return {"type": "error", "error": error}
        return {"error": error | {"param": None, "code": self.code}}
