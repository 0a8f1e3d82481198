"""Limits on the memory that requests' bodies take."""

import re

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ds4mlx.server.errors import ApiError

SMALL_BODY = 1 << 20  # bytes; the cap on connections bounds what these take
_BASE64 = re.compile(rb'(?:;base64,|"data": ?")(?=[^"]{256})')  # the start of a data URL's bytes, or of Anthropic's


class BodyBudget:
    """Middleware that refuses a large body while those of all unanswered requests take over `limit` bytes."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit
        self._total = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counting_receive() -> Message:
            nonlocal received
            message = await receive()
            size = len(message.get("body", b""))
            if size and received + size > SMALL_BODY and self._total + size > self._limit:
                raise ApiError(429, f"The requests under way take over {self._limit:,} bytes. Try again shortly.")
            received += size
            self._total += size
            return message

        try:
            await self._app(scope, counting_receive, send)
        finally:
            self._total -= received


async def receive_body(request: Request, limit: int, text_limit: int) -> bytes:
    """A request's body, which may have `limit` bytes, and `text_limit` of them outside base64 data."""
    too_large = ApiError(413, f"The request is over {limit:,} bytes. Send a shorter conversation, or fewer images.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "The request's body was cut off.") from None
    if has_more_text(data, text_limit):
        raise ApiError(413, f"The request has over {text_limit:,} bytes of text. Send a shorter conversation.")
    return bytes(data)


def has_more_text(body: bytes | bytearray, limit: int) -> bool:
    """Whether over `limit` bytes of a JSON body lie outside strings of base64. It searches no more than that many.

    It does not parse the body, as parsed JSON can take twenty times its bytes.
    """
    place = 0
    while len(body) - place > limit:
        start = _BASE64.search(body, place, place + limit)
        if not start:
            return True
        limit -= start.end() - place
        place = body.find(b'"', start.end())
        if place < 0:  # it is cut off, as the parser will say
            break
    return False
