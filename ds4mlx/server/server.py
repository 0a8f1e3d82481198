"""The server: its settings, its routes and its life cycle."""

from __future__ import annotations

import asyncio
import ipaddress
import json
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.identity import fingerprint
from ds4mlx.engine.machine import raise_file_limit
from ds4mlx.errors import CheckpointError, Error, InputError
from ds4mlx.processes import DEFAULT_PORT
from ds4mlx.server import NO_THINK_SUFFIX
from ds4mlx.server.errors import ApiError, report
from ds4mlx.server.guard import STATIC_PREFIX, AllowList, Guard
from ds4mlx.server.limits import BodyBudget, receive_body
from ds4mlx.server.metrics import Metrics
from ds4mlx.server.native import COUNT_PATH, END_THINKING_PATH, GENERATE_PATH
from ds4mlx.server.page import calls as page
from ds4mlx.server.page import markdown
from ds4mlx.server.protocols.options import read_body
from ds4mlx.server.requests import ApiRequest, RequestReader
from ds4mlx.server.response import Dispatcher, GenerationResponse, Job
from ds4mlx.streams import EngineClient
from ds4mlx.text.json_values import Json, as_text

if TYPE_CHECKING:
    from ds4mlx.engine.engine import Engine

_Route = tuple[str, str, Callable[[Request], Awaitable[Response]]]  # a method, a path and an endpoint

_BASE_PATHS = "/v1", "", "/beta", "/anthropic/v1", "/anthropic"  # all but the first are for DeepSeek's base addresses
_POLL_SECONDS = 0.1
_MAX_CONNECTIONS = 1024  # a quarter of the descriptors, so that the expert cache and the prefix cache have theirs

_ROUTES_ADVICE = (
    "This server takes POST at /v1/chat/completions, /v1/responses, /v1/completions and /v1/messages, and GET at "
    "/v1/models. An OpenAI client's base address ends in /v1, and an Anthropic client's does not."
)


@dataclass(frozen=True)
class Settings:
    """The options of `ds4mlx serve`."""

    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    api_key: str | None = field(default=None, repr=False)
    names: Sequence[str] = ()  # host names that clients may use, besides the loopback ones
    defaults: Mapping[str, Any] = field(default_factory=dict)  # keywords of GenerationOptions
    queue: int = 64  # requests that may wait
    body_limit: int = 128 << 20  # bytes; an agent sends all of its images with every request
    text_limit: int = 16 << 20  # of those, outside base64 data; a million tokens of prose are about 4 MB
    total_body_limit: int = 512 << 20  # bytes, of all the requests that have not been answered yet
    keep_alive: float = 5.0  # seconds
    health_seconds: float = 2.0  # between checks of the engine and the model's files, and from a failure to the exit
    stream_tool_calls: bool = False
    # The owner's key. It opens the private routes, and shares the prefix cache of the owner's own commands.
    secret: str = field(default_factory=secrets.token_urlsafe, repr=False)
    in_use: Callable[[], AbstractContextManager[object]] = nullcontext  # entered for each POST, until it is answered


def listen(settings: Settings) -> socket.socket:
    """Claims the port. Do it before loading a model, which takes minutes."""
    host = settings.host
    port = settings.port
    if settings.api_key is not None and not settings.api_key.strip():
        raise InputError("The API key is empty. Give a key, or leave the flag out.")
    if not settings.api_key and not _is_loopback(host):
        raise InputError(f"Other machines could reach {host or 'every address'}, so it needs --api-key.")
    if not 0 <= port < 1 << 16:
        raise InputError(f"A port is a number from 0 to 65535, not {port}.")
    AllowList(settings.names)  # refuses a bad entry
    raise_file_limit()
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host} port {port}: {error}. Choose another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited; or tokens wait for acknowledgements
    return listener


def local_url(listener: socket.socket) -> str:
    """Where a client on this machine reaches the server."""
    host, port = listener.getsockname()[:2]
    return _url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class PageServer:
    """An HTTP server of the page alone, whose engine may be another server's.

    `calls` are functions that the page may call, by path, beside or in place of those that every visitor has.
    """

    def __init__(
        self,
        engine: EngineClient,
        listener: socket.socket,
        settings: Settings,
        calls: Mapping[str, Callable[..., Json]],
    ) -> None:
        self.url = _url(*listener.getsockname()[:2])
        self._engine = engine
        self._listener = listener
        self._settings = settings
        self._calls = calls
        metrics = Metrics(engine, is_public=not settings.api_key)
        self._dispatcher = Dispatcher(metrics, engine.status.max_sequences, settings.queue)
        self._stopping = False  # a plain flag, so that a signal handler may set it
        self._failure: BaseException | None = None

    def run(self) -> None:
        """Serve until `stop`. If the engine fails or the model's files change, raise an Error that says so."""
        # On the main thread uvicorn would take the signals, and then wait for replies that may last an hour.
        with ThreadPoolExecutor(1, "ds4mlx-http") as thread:
            try:
                serving = thread.submit(asyncio.run, self._serve())
                while not serving.done():  # a signal that another thread receives is handled only once this one wakes
                    wait([serving], _POLL_SECONDS)
                serving.result()
            finally:
                self.stop()
        if self._failure:
            raise Error(f"The server has stopped. {self._failure}") from self._failure

    def stop(self) -> None:
        """End the replies under way, keeping their prefixes. Any thread or signal handler may call this."""
        self._stopping = True

    async def _serve(self) -> None:
        config = uvicorn.Config(
            self._app(),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            proxy_headers=False,
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_keep_alive=120,  # longer than clients keep an idle connection, or closing it races their reuse
            timeout_graceful_shutdown=2,
        )
        http = uvicorn.Server(config)
        async with asyncio.TaskGroup() as group:
            group.create_task(http.serve([self._listener]))
            watching = group.create_task(self._watch_health())
            while not self._stopping:
                await asyncio.sleep(_POLL_SECONDS)
            watching.cancel()
            self._dispatcher.close("The server is shutting down.")
            http.should_exit = True

    async def _watch_health(self) -> None:
        """Runs beside the server, and may stop it. The page alone just shows each reply's failure."""

    def _routes(self) -> list[_Route]:
        defaults = self._settings.defaults
        calls: dict[str, Callable[..., Json]] = {
            "/page/start": lambda: page.describe(self._engine, defaults),
            "/page/attach": page.attach,
            "/page/markdown": markdown.render,
            **self._calls,
        }
        return [
            ("GET", "/", page.static_file),
            ("GET", STATIC_PREFIX + "{name}", page.static_file),
            ("POST", "/page/reply", partial(self._generate, partial(page.reply, self._engine, defaults))),
            ("POST", "/page/end_thinking", self._end_thinking),
            *(("POST", path, partial(self._answer, page.as_reader(call))) for path, call in calls.items()),
        ]

    def _app(self) -> ASGIApp:
        settings = self._settings
        router = Starlette(
            routes=[Route(path, endpoint, methods=[method]) for method, path, endpoint in self._routes()],
            exception_handlers=dict.fromkeys((ApiError, Error, HTTPException, RecursionError, Exception), _refuse),
        )
        budgeted = BodyBudget(router, settings.total_body_limit)

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            with settings.in_use() if scope["method"] == "POST" else nullcontext():
                await budgeted(scope, receive, send)

        return Guard(app, AllowList([settings.host, *settings.names]), settings.api_key, settings.secret)

    async def _body(self, request: Request) -> bytes:
        return await receive_body(request, self._settings.body_limit, self._settings.text_limit)

    async def _generate(self, read: Callable[[str, bytes], ApiRequest], request: Request) -> Response:
        body = await self._body(request)
        job = Job(self._dispatcher, request.scope["path"], body, partial(read, request.state.caller))
        return GenerationResponse(self._dispatcher, job, self._settings.keep_alive)

    async def _answer(self, read: Callable[[str, bytes], Json], request: Request) -> Response:
        body = await self._body(request)
        reading = self._dispatcher.run_blocking(len(body), partial(read, request.state.caller, body))
        return Response(json.dumps(await asyncio.wrap_future(reading)), media_type="application/json")

    async def _end_thinking(self, request: Request) -> Response:
        stream = self._dispatcher.streams.get(as_text(read_body(await self._body(request)).get("id")))
        if stream:
            stream.end_thinking()
        return JSONResponse({"found": stream is not None})


class Server(PageServer):
    """The HTTP server of one engine: the APIs, the private routes and the page."""

    _engine: Engine

    def __init__(self, engine: Engine, listener: socket.socket, settings: Settings) -> None:
        super().__init__(engine, listener, settings, {})
        self._reader = RequestReader(engine, settings.defaults, settings.stream_tool_calls)
        self._created = int(time.time())

    async def _watch_health(self) -> None:
        """Stop the server once it has failed, but first leave clients and monitors some time to hear why."""
        while await self._is_healthy():
            await asyncio.sleep(self._settings.health_seconds)
        await asyncio.sleep(self._settings.health_seconds)
        self.stop()

    async def _is_healthy(self) -> bool:
        """Whether the engine works, and the files at the model's path are still those that it has loaded."""
        if self._failure:
            return False
        if failure := self._engine.status.failure:
            reason = "The engine has failed, and the server's log says why."
        elif await asyncio.to_thread(_has_changed, self._engine.checkpoint):
            reason = "The model's files have changed since they were loaded."
            failure = CheckpointError(f"{reason} Start it again, to load {self._engine.checkpoint.folder} anew.")
        else:
            return True
        self._failure = failure
        self._dispatcher.close(f"{reason} Start the server again.")
        return False

    def _routes(self) -> list[_Route]:
        reader = self._reader
        apis: list[_Route] = [
            ("POST", "/chat/completions", partial(self._generate, reader.chat_completion)),
            ("POST", "/completions", partial(self._generate, reader.completion)),
            ("POST", "/responses", partial(self._generate, reader.response)),
            ("POST", "/messages", partial(self._generate, reader.message)),
            ("POST", "/messages/count_tokens", partial(self._answer, reader.count_message_tokens)),
            ("GET", "/models", self._list_models),
            ("GET", "/models/{name:path}", self._get_model),
        ]
        routes = [(method, base + path, endpoint) for base in _BASE_PATHS for method, path, endpoint in apis]
        routes += [
            ("POST", "/tokenize", partial(self._answer, reader.tokenize)),
            ("POST", "/detokenize", partial(self._answer, reader.detokenize)),
            ("GET", "/health", self._health),
            ("GET", "/metrics", self._metrics),
            # The private routes take every option of the library, so the guard admits only the owner to them.
            ("POST", GENERATE_PATH, partial(self._generate, reader.native)),
            ("POST", COUNT_PATH, partial(self._answer, reader.count_native_tokens)),
            ("POST", END_THINKING_PATH, self._end_thinking),
        ]
        return routes + super()._routes()

    async def _list_models(self, request: Request) -> Response:
        names = [self._engine.name, self._engine.name + NO_THINK_SUFFIX]
        models = [self._model(name) for name in names]
        return JSONResponse(
            {"object": "list", "data": models, "has_more": False, "first_id": names[0], "last_id": names[-1]}
        )

    async def _get_model(self, request: Request) -> Response:
        return JSONResponse(self._model(request.path_params["name"]))

    def _model(self, name: str) -> dict[str, Any]:
        """A model object with OpenAI's and Anthropic's fields, and the context under each name that clients read."""
        return {
            "id": name,
            "object": "model",
            "type": "model",
            "display_name": self._engine.name + (NO_THINK_SUFFIX if name.endswith(NO_THINK_SUFFIX) else ""),
            "owned_by": "ds4mlx",
            "lifecycle": "active",
            "created": self._created,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created)),
            **dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), self._engine.status.context),
        }

    async def _health(self, request: Request) -> Response:
        if not await self._is_healthy():
            raise ApiError(503, self._dispatcher.closing_reason)
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(self._dispatcher.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _has_changed(checkpoint: Checkpoint) -> bool:
    """Whether a file of the model has been written or deleted since it was opened."""
    try:
        return fingerprint(Folder(checkpoint.folder), checkpoint.file_names) != checkpoint.fingerprint
    except CheckpointError:
        return True


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        message = f"There is no {request.method} {path}. {_ROUTES_ADVICE}"
        return ApiError(error.status_code, message).response(path)
    return report(error, path).response(path)
