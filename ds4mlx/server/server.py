"""The server: its settings, its routes and its life cycle."""

from __future__ import annotations

import asyncio
import ipaddress
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ds4mlx.engine.machine import raise_file_limit
from ds4mlx.errors import Error, InputError
from ds4mlx.processes import DEFAULT_PORT
from ds4mlx.server.body import BodyBudget, has_more_text
from ds4mlx.server.errors import ApiError
from ds4mlx.server.guard import OWNER, AllowList, Guard
from ds4mlx.server.model_names import NO_THINK_SUFFIX
from ds4mlx.server.native import COUNT_PATH, GENERATE_PATH, SECRET_HEADER, NativeRequest
from ds4mlx.server.requests import CHAT, MESSAGES, RESPONSES, GenerationRequest, RequestReader
from ds4mlx.server.response import GenerationResponse
from ds4mlx.server.worker import Worker, log

if TYPE_CHECKING:
    from ds4mlx.engine.engine import Engine

T = TypeVar("T")

_BASE_PATHS = "/v1", "", "/beta", "/anthropic/v1", "/anthropic"  # all but the first are for DeepSeek's base addresses
_MAX_CONNECTIONS = 1024  # a quarter of the descriptors, so that the expert cache and the prefix cache have theirs


@dataclass(frozen=True)
class Settings:
    """The options of `ds4mlx serve`."""

    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    api_key: str | None = field(default=None, repr=False)
    names: Sequence[str] = ()  # host names that clients may use, besides the loopback ones
    defaults: Mapping[str, Any] = field(default_factory=dict)  # arguments of `generate`
    queue: int = 64  # requests that may wait
    body_limit: int = 128 << 20  # bytes; an agent sends all of its images with every request
    text_limit: int = 16 << 20  # of those, outside base64 data; a million tokens of prose are about 4 MB
    total_body_limit: int = 512 << 20  # bytes, of all the requests that have not been answered yet
    keep_alive: float = 5.0  # seconds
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


class Server:
    """The HTTP server of one engine."""

    def __init__(self, engine: Engine, listener: socket.socket, settings: Settings) -> None:
        self.secret = settings.secret
        self.url = _url(*listener.getsockname()[:2])
        self._engine = engine
        self._listener = listener
        self._settings = settings
        self._requests = RequestReader(engine, settings.defaults, settings.stream_tool_calls)
        self._worker = Worker(engine, settings.queue)
        self._reader = ThreadPoolExecutor(1)  # tokenizing takes time and memory: off the event loop, one at a time
        self._created = int(time.time())

    def run(self) -> None:
        """Serves until `stop`."""
        settings = self._settings
        app = partial(self._marking_use, BodyBudget(self._app(), settings.total_body_limit))
        config = uvicorn.Config(
            Guard(app, AllowList([settings.host, *settings.names]), settings.api_key, settings.secret),
            limit_concurrency=_MAX_CONNECTIONS,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            proxy_headers=False,
            timeout_keep_alive=120,  # longer than clients keep an idle connection, or closing it races their reuse
            timeout_graceful_shutdown=2,
        )
        http = uvicorn.Server(config)
        thread = threading.Thread(target=http.run, args=([self._listener],), name="http", daemon=True)
        thread.start()
        try:
            self._worker.run()
        finally:
            http.should_exit = True
            thread.join()
            self._reader.shutdown(cancel_futures=True)

    def stop(self) -> None:
        """Ends the replies under way, keeping their prefixes. May be called from any thread, or a signal handler."""
        self._worker.stopping = True

    async def _marking_use(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        with self._settings.in_use() if scope["method"] == "POST" else nullcontext():
            await app(scope, receive, send)

    def _app(self) -> Starlette:
        apis = [
            ("POST", "/chat/completions", partial(self._generate, partial(self._requests.conversation, CHAT))),
            ("POST", "/responses", partial(self._generate, partial(self._requests.conversation, RESPONSES))),
            ("POST", "/messages", partial(self._generate, partial(self._requests.conversation, MESSAGES))),
            ("POST", "/completions", partial(self._generate, self._requests.completion)),
            ("POST", "/messages/count_tokens", self._count),
            ("GET", "/models", self._list_models),
            ("GET", "/models/{name:path}", self._get_model),
        ]
        routes = [
            *(Route(base + path, answer, methods=[method]) for base in _BASE_PATHS for method, path, answer in apis),
            Route("/tokenize", partial(self._answer, self._requests.tokenize), methods=["POST"]),
            Route("/detokenize", partial(self._answer, self._requests.detokenize), methods=["POST"]),
            Route(GENERATE_PATH, self._native, methods=["POST"]),
            Route(COUNT_PATH, self._native, methods=["POST"]),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        handled = ApiError, Error, HTTPException, Exception
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _refuse))

    async def _generate(self, read: Callable[[str, bytes], GenerationRequest], request: Request) -> Response:
        generation = await self._read(request, partial(read, request.state.caller))
        return GenerationResponse(self._worker, generation, self._settings.keep_alive)

    async def _count(self, request: Request) -> Response:
        return JSONResponse({"input_tokens": await self._read(request, partial(self._requests.count, MESSAGES))})

    async def _answer(self, read: Callable[[bytes], Any], request: Request) -> Response:
        return JSONResponse(await self._read(request, read))

    async def _native(self, request: Request) -> Response:
        """The private routes. They take every option of the library, paths too, so only the owner may use them."""
        offered = request.headers.get(SECRET_HEADER, "").encode()
        if request.state.caller != OWNER and not secrets.compare_digest(offered, self.secret.encode()):
            raise ApiError(403, "This route is for the commands of the server's owner. The APIs are under /v1.")
        call = await self._read(request, NativeRequest.from_bytes)
        if request.scope["path"] == COUNT_PATH:
            return JSONResponse({"tokens": await asyncio.to_thread(self._engine.count_tokens, call.prompt)})
        return GenerationResponse(self._worker, call, self._settings.keep_alive)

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
            **dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), self._engine.context),
        }

    async def _health(self, request: Request) -> Response:
        if self._engine.failure:
            raise ApiError(503, "The engine has failed, and the server's log says why. Start the server again.")
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(self._worker.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _read(self, request: Request, read: Callable[[bytes], T]) -> T:
        limit = self._settings.body_limit
        data = bytearray()
        too_large = f"The request is over {limit:,} bytes. Send a shorter conversation, or fewer images."
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, too_large)
        try:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise ApiError(413, too_large)
        except ClientDisconnect:
            raise ApiError(400, "The request's body was cut off.") from None
        if has_more_text(data, text_limit := self._settings.text_limit):
            raise ApiError(413, f"The request has over {text_limit:,} bytes of text. Send a shorter conversation.")
        return await asyncio.get_running_loop().run_in_executor(self._reader, read, bytes(data))


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"There is no {request.method} {path}. The APIs are under /v1.")
    elif isinstance(error, ApiError | Error):  # agents often hide the message from their user
        log.info("%s: refused: %.300s", path, ApiError.of(error).message)
    return ApiError.of(error).response(path)
