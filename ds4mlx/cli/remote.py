"""A running `ds4mlx serve` in the place of an engine, so that every window shares one copy of the model."""

from __future__ import annotations

import json
import socket
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.errors import ContextError, Error, InputError
from ds4mlx.images.sources import image_parts
from ds4mlx.outputs import Done, Event, Stats
from ds4mlx.server.discovery import ServerRecord, running_servers
from ds4mlx.server.native import COUNT_PATH, GENERATE_PATH, SECRET_HEADER, NativeRequest, read_event

_SILENCE_SECONDS = 120  # a server says something every few seconds, even in a long prefill
_REMEDY = "Start `ds4mlx serve` again, or load the model here with --local."


def server_of(folder: Path) -> ServerRecord | None:
    """This user's newest server of the model in `folder`, which is a resolved path."""
    return next((server for server in running_servers() if server.folder == str(folder)), None)


class RemoteEngine:
    """The part of `Engine` that commands need, answered by a server.

    The server is looked up for each request, so one that has been started again is found on whatever port it has.
    """

    concurrency = MAX_DECODE_TOKENS

    def __init__(self, server: ServerRecord, *, is_demo: bool) -> None:
        self.name = server.name
        self.context = server.context
        self.is_demo = is_demo
        self._folder = Path(server.folder)

    def session(self) -> RemoteSession:
        return RemoteSession(self)

    def count_tokens(self, prompt: Any) -> int:
        with self.post(COUNT_PATH, NativeRequest(prompt, {})) as (_, response):
            return json.load(response)["tokens"]

    @contextmanager
    def post(self, path: str, request: NativeRequest) -> Iterator[tuple[socket.socket, HTTPResponse]]:
        """The connection and the response to a request. The server cancels it if the block ends first."""
        if not (server := server_of(self._folder)):
            raise _absence()
        self.context = server.context
        headers = {SECRET_HEADER: server.secret.encode(), "x-api-key": (server.api_key or "").encode()}
        try:
            with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=_SILENCE_SECONDS)) as connection:
                connection.connect()
                link = connection.sock
                with suppress(BrokenPipeError, ConnectionResetError):  # a refusal can come before the body has gone
                    connection.request("POST", path, request.to_bytes(), headers)
                with connection.getresponse() as response:
                    if response.status != HTTPStatus.OK:
                        raise _failure(json.load(response)["error"])
                    yield link, response
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            raise Error(f"The server at {server.url} has stopped answering. {_REMEDY}") from error


class RemoteSession:
    """The part of `Session` that commands need. It holds no state: the server's prefix cache does."""

    def __init__(self, engine: RemoteEngine) -> None:
        self.stats = Stats()
        self._engine = engine
        self._link: socket.socket | None = None

    def stream_generate(self, prompt: Any, **options: Any) -> Generator[Event, None, None]:
        """As `Session.stream_generate`: it raises a refusal at once, and closing the generator cancels."""
        if images := options.get("images"):  # a path means nothing in the server's folder
            options["images"] = [part["image_url"]["url"] for part in image_parts(images)]
        events = self._events(NativeRequest(prompt, options))
        next(events)
        return cast(Generator[Event, None, None], events)

    def _events(self, request: NativeRequest) -> Generator[Event | None, None, None]:
        """None once the server has accepted the request, and then the reply's events."""
        with self._engine.post(GENERATE_PATH, request) as (self._link, response):
            lines = (line.removeprefix(b"data: ") for line in response if line.startswith(b"data: "))
            for count, document in enumerate(map(json.loads, lines)):
                if "error" in document:
                    raise _failure(document["error"])
                event, self.stats = read_event(document)
                if not count:
                    yield None
                yield event
                if isinstance(event, Done):
                    return
            raise ConnectionResetError

    def _cancel(self) -> None:
        """End the open stream, from any thread."""
        if self._link:
            with suppress(OSError):
                self._link.shutdown(socket.SHUT_RDWR)


def _absence() -> Error:
    """Why no server has the model."""
    servers = running_servers()
    if any(server.is_loading for server in servers):
        return Error("A server is loading its model. Try again when it is ready.")
    other = f" The one at {servers[0].url} has another model, {servers[0].name}." if servers else ""
    return Error(f"The server has stopped.{other} {_REMEDY}")


def _failure(error: dict[str, Any]) -> Error:
    if error["code"] == "context_length_exceeded":
        return ContextError(f"{error['message']} That is the server's context, which `ds4mlx serve --context` sets.")
    if error["type"] in ("invalid_request_error", "request_too_large"):
        return InputError(error["message"])
    return Error(f"The server could not answer: {error['message']}")
