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
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ds4mlx.engine.machine import raise_file_limit
from ds4mlx.errors import Error, InputError
from ds4mlx.server.body import BodyBudget, has_more_text
from ds4mlx.server.discovery import DEFAULT_PORT
from ds4mlx.server.errors import ApiError
from ds4mlx.server.guard import Guard
from ds4mlx.server.http import HttpServer
from ds4mlx.server.metrics import CONTENT_TYPE
from ds4mlx.server.native import COUNT_PATH, GENERATE_PATH, SECRET_HEADER, NativeRequest
from ds4mlx.server.requests import CHAT, MESSAGES, RESPONSES, GenerationRequest, RequestReader
from ds4mlx.server.response import GenerationResponse
from ds4mlx.server.worker import Worker, log

if TYPE_CHECKING:
    from ds4mlx.engine.engine import Engine

T = TypeVar("T")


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
        self.secret = secrets.token_urlsafe()  # opens the private routes
        self._engine = engine
        self._listener = listener
        self._settings = settings
        self._requests = RequestReader(engine, settings.defaults, settings.stream_tool_calls)
        self._worker = Worker(engine, settings.queue)
        self._reader = ThreadPoolExecutor(1)  # tokenizing takes time and memory: off the event loop, one at a time
        self._created = int(time.time())

    @property
    def url(self) -> str:
        return _url(*self._listener.getsockname()[:2])

    def run(self) -> None:
        """Serves until `stop`."""
        settings = self._settings
        app = BodyBudget(self._app(), settings.total_body_limit)
        config = uvicorn.Config(
            Guard(app, settings.api_key, [settings.host, *settings.names]),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            proxy_headers=False,
            timeout_keep_alive=120,  # longer than clients keep an idle connection, or closing it races their reuse
            timeout_graceful_shutdown=2,
        )
        http = HttpServer(config, self._listener)
        thread = threading.Thread(target=http.run, name="http", daemon=True)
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

    def _app(self) -> Starlette:
        readers: dict[str, Callable[[bytes], GenerationRequest]] = {
            "/v1/chat/completions": partial(self._requests.conversation, CHAT),
            "/v1/responses": partial(self._requests.conversation, RESPONSES),
            "/v1/messages": partial(self._requests.conversation, MESSAGES),
            "/v1/completions": self._requests.completion,
        }
        routes = [
            *(Route(path, partial(self._generate, read), methods=["POST"]) for path, read in readers.items()),
            Route("/v1/messages/count_tokens", self._count, methods=["POST"]),
            Route("/tokenize", partial(self._answer, self._requests.tokenize), methods=["POST"]),
            Route("/detokenize", partial(self._answer, self._requests.detokenize), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route(GENERATE_PATH, self._native, methods=["POST"]),
            Route(COUNT_PATH, self._native, methods=["POST"]),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        handled = ApiError, Error, HTTPException, Exception
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _refuse))

    async def _generate(self, read: Callable[[bytes], GenerationRequest], request: Request) -> Response:
        return GenerationResponse(self._worker, await self._read(request, read), self._settings.keep_alive)

    async def _count(self, request: Request) -> Response:
        return JSONResponse({"input_tokens": await self._read(request, partial(self._requests.count, MESSAGES))})

    async def _answer(self, read: Callable[[bytes], Any], request: Request) -> Response:
        return JSONResponse(await self._read(request, read))

    async def _native(self, request: Request) -> Response:
        """The private routes. They take every option of the library, paths too, so only the owner may use them."""
        if not secrets.compare_digest(request.headers.get(SECRET_HEADER, "").encode(), self.secret.encode()):
            raise ApiError(403, "This route is for the commands of the server's owner. The APIs are under /v1.")
        call = await self._read(request, NativeRequest.from_bytes)
        if request.scope["path"] == COUNT_PATH:
            return JSONResponse({"tokens": await asyncio.to_thread(self._engine.count_tokens, call.prompt)})
        return GenerationResponse(self._worker, call, self._settings.keep_alive)

    async def _models(self, request: Request) -> Response:
        """With the fields of both OpenAI's and Anthropic's model objects."""
        name = request.path_params.get("name") or self._engine.name
        model = {"id": name, "object": "model", "created": self._created, "owned_by": "ds4mlx"}
        model |= {"type": "model", "display_name": self._engine.name, "context_length": self._engine.context}
        model |= {"lifecycle": "active", "max_input_tokens": self._engine.context}
        model["created_at"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created))
        listing = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
        return JSONResponse(model if request.path_params.get("name") else listing)

    async def _health(self, request: Request) -> Response:
        if self._engine.failure:
            raise ApiError(503, "The engine has failed, and the server's log says why. Start the server again.")
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(self._worker.metrics.text(), media_type=CONTENT_TYPE)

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
