"""The page's files, and the calls that any of its visitors may make. None of them opens a saved chat."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError, validate_call
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ds4mlx.attachments.contents import read_contents
from ds4mlx.attachments.sources import read_data_url
from ds4mlx.errors import InputError
from ds4mlx.hub import DEMO_NAME
from ds4mlx.images.decoding import MAX_BYTES
from ds4mlx.options import GenerationOptions
from ds4mlx.server.native import EventWriter
from ds4mlx.server.protocols.options import read_body
from ds4mlx.server.requests import ApiRequest, Choice, cache_salt
from ds4mlx.settings import flags_of
from ds4mlx.streams import EngineClient
from ds4mlx.text.json_values import Json

T = TypeVar("T")

_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "cache-control": "no-store",
}


async def static_file(request: Request) -> Response:
    path = _FILES.get(request.path_params.get("name", "index.html"))
    if path is None or path.suffix not in _MEDIA_TYPES:
        raise HTTPException(404)
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


def as_reader(function: Callable[..., T]) -> Callable[[str, bytes], T]:
    """A reader of requests whose body has the keyword arguments of `function`, checked against its annotations."""
    checked = validate_call(function)

    def read(caller: str, data: bytes) -> T:
        try:
            return checked(**read_body(data))
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None

    return read


def describe(engine: EngineClient, defaults: Mapping[str, Any]) -> Json:
    """What the page shows of the model, and the limits that it checks itself."""
    return {
        "model": engine.name,
        "is_demo": engine.name == DEMO_NAME,
        "context": engine.status.context,
        "think": GenerationOptions.of(defaults).think,
        "file_limit": MAX_BYTES,
    }


def attach(name: str, url: str) -> Json:
    """The content parts for a file in a data URL."""
    try:
        attachment = read_contents(read_data_url(url, name), name)
    except InputError as error:
        raise InputError(str(error)) from None  # its subclasses are reported with words that only agents need
    return {"parts": attachment.parts, "summary": attachment.summary, "notice": attachment.notice}


def reply(engine: EngineClient, defaults: Mapping[str, Any], caller: str, data: bytes) -> ApiRequest:
    """The request for the next reply in a chat, whose events go out as on the private route."""

    def read(messages: list[Json], settings: Json, tag: str | None, id: str, stream: bool) -> ApiRequest:
        if refused := settings.keys() - flags_of(GenerationOptions).keys():  # others could name a file of ours
            raise InputError(f"The page has no option called {min(refused)}.")
        scope = {"cache_salt": cache_salt(caller, {}), "cache_tag": tag}
        submit = partial(engine.submit, messages, {**defaults, **settings, **scope})
        return ApiRequest([Choice(submit, EventWriter(), id)], stream=True)

    return as_reader(read)(caller, data)
