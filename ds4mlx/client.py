"""A server in the place of an engine, so that all of a user's commands and programs share one copy of the model."""

from __future__ import annotations

import json
import secrets
import socket
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, Self
from urllib.parse import urlsplit

from ds4mlx import hub, processes
from ds4mlx.background import Loading, ServerSpec, default_model, is_large, using_server
from ds4mlx.checkpoint.disk import ProgressCallback
from ds4mlx.errors import ContextError, Error, InputError, ResourceError
from ds4mlx.files import PathLike
from ds4mlx.options import GenerationOptions, LoadOptions
from ds4mlx.outputs import Done, Event, Stats, Status
from ds4mlx.processes import Process
from ds4mlx.server.native import COUNT_PATH, END_THINKING_PATH, GENERATE_PATH, NativeRequest, read_event
from ds4mlx.settings import CommandOptions, load_settings, read_settings
from ds4mlx.streams import OptionsLike, OutputQueue, PromptLike, ReplyStream
from ds4mlx.text.answers import AnswerFormat, InvalidAnswer, schema_format

_SILENCE_SECONDS = 120  # a server says something every few seconds, even in a long prefill
_CONNECTION_ERRORS = OSError, HTTPException, json.JSONDecodeError


def connect(
    source: PathLike | None = None,
    *,
    revision: str | None = None,
    download_dir: PathLike | None = None,
    idle_minutes: float | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> RemoteEngine:
    """An engine that generates through this user's server of a model. If none runs, one is started in the background.

    Args:
        source: As in `load`. None chooses the model as the commands do.
        revision: Of a Hub id.
        download_dir: Where a Hub model goes, if not to the usual place.
        idle_minutes: How long a server that this starts keeps the model after its last use.
        progress: Called with a stage's name, its bytes done and its bytes in all.
        options: The fields of `LoadOptions`, which the server must satisfy. The user's settings fill in the others.
    """
    checked = LoadOptions.of(options)
    settings = CommandOptions.of(read_settings(CommandOptions))
    if idle_minutes is not None:
        settings = replace(settings, idle_minutes=idle_minutes)
    ref = default_model(download_dir) if source is None else hub.ModelRef(source, revision, download_dir)
    model = hub.resolve(ref, progress=progress)
    wanted = load_settings(is_demo=model.is_demo) | {name: getattr(checked, name) for name in options}
    spec = ServerSpec(ref, wanted, idle_minutes=settings.idle_minutes if is_large(model) else 0)
    return RemoteEngine(spec, model, start=True, loading=lambda: nullcontext(progress))


class NoServerError(Error):
    """No server has the model, and none may be started."""


class RemoteEngine:
    """The engine of a server that satisfies `spec`, for `generate`, `stream_generate` and `generate_batch`.

    If that server has gone by the next request, another is found or, with `start`, started.
    """

    def __init__(self, spec: ServerSpec, model: hub.Model, *, start: bool, loading: Loading = nullcontext) -> None:
        self._spec = spec
        self._model = model
        self._start = start
        self._loading = loading
        self._held = ExitStack()
        server = self._held.enter_context(using_server(spec, model, start=start, loading=loading))
        if server is None:
            raise NoServerError
        if server.idle_minutes != 0:  # otherwise it would exit between two requests
            self._held.close()
        self.server = server
        self.name = server.model

    @property
    def status(self) -> Status:
        """The server's limits. Its load is not reported."""
        return Status(self.server.context, self.server.max_sequences)

    def submit(self, prompt: PromptLike, options: OptionsLike) -> ReplyStream:
        """As `Engine.submit`."""
        options = GenerationOptions.of(options)
        request = _request(prompt, options)
        with self._using_server() as server:
            link, response = _post(server, GENERATE_PATH, request.to_bytes())
        answer_format = None if options.schema is None else schema_format(options.schema)
        return RemoteStream(server, link, response, request.id, answer_format)

    def count_tokens(self, prompt: PromptLike, **options: Any) -> int:
        request = _request(prompt, GenerationOptions.of(options))
        with self._using_server() as server:
            return _call(server, COUNT_PATH, request.to_bytes())["tokens"]

    def close(self) -> None:
        """Let go of the server. It goes on running, unless it was started only for a small model."""
        self._held.close()
        if self.server.idle_minutes == 0:
            processes.stop_if_idle(self.server)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _using_server(self) -> Iterator[Process]:
        finding = using_server(self._spec, self._model, start=self._start, loading=self._loading, last=self.server)
        with finding as server:
            if server is None:
                raise NoServerError("The server has stopped. Start `ds4mlx serve` again, or use --local.")
            if server.fingerprint != self.server.fingerprint:
                raise Error(f"The files of {self.name} have changed since this began. Start it again to use them.")
            self.server = server
            yield server


class RemoteStream(ReplyStream):
    """The events of a server's reply, which a thread reads. Closing the connection cancels the reply."""

    def __init__(
        self,
        server: Process,
        link: socket.socket,
        response: HTTPResponse,
        request_id: str,
        answer_format: AnswerFormat | None,
    ) -> None:
        super().__init__(OutputQueue(), Stats())
        self._server = server
        self._link = link
        self._request_id = request_id
        self._answer_format = answer_format
        arguments = server, link, response, self._outputs  # not `self`, so that dropping the stream cancels it
        threading.Thread(target=_read_events, args=arguments, name="ds4mlx-reply", daemon=True).start()

    def end_thinking(self) -> None:
        with suppress(Error):  # the reply has ended, or its stream will say what is wrong
            _call(self._server, END_THINKING_PATH, json.dumps({"id": self._request_id}).encode())

    def _process(self, output: tuple[Event, Stats]) -> Iterable[Event]:
        event, self.stats = output
        if isinstance(event, Done) and event.reply.parsed is not None and self._answer_format:
            event = _with_instance(event, self._answer_format)
        return [event]

    def _abandon(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)


def _with_instance(done: Done, answer_format: AnswerFormat) -> Done:
    """The same event with the answer as an instance of the caller's pydantic class, which the server does not have."""
    if answer_format.model is None:
        return done
    try:
        return Done(replace(done.reply, parsed=answer_format.parse(done.reply.text)))
    except InvalidAnswer as error:
        return Done(replace(done.reply, parsed=None, finish_detail="invalid_answer", answer_error=str(error)))


def _request(prompt: Any, options: GenerationOptions) -> NativeRequest:
    """A request in JSON values. Files are read here, since a path means nothing in the server's folder."""
    values = options.given()
    if isinstance(prompt, str) and values.keys() & {"images", "files"}:
        from ds4mlx.text.prompt import as_messages

        prompt = as_messages(prompt, options)
        values = replace(options, system=None, images=None, files=None).given()
    if options.schema is not None and not isinstance(options.schema, Mapping):
        values["schema"] = schema_format(options.schema).schema
    plain_prompt, plain_values = json.loads(json.dumps([prompt, values], default=_json_value))
    return NativeRequest(plain_prompt, plain_values, secrets.token_hex(16))


def _json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # token ids in numpy or MLX
        return value.tolist()
    if isinstance(value, Mapping | range):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise InputError(f"A request to a server holds only JSON values, not {value!r:.80}.")


def _post(server: Process, path: str, body: bytes) -> tuple[socket.socket, HTTPResponse]:
    """Send a request, and return the connection and the response once the server has accepted it."""
    with ExitStack() as on_failure:
        connection = HTTPConnection(urlsplit(server.url).netloc, timeout=_SILENCE_SECONDS)
        on_failure.callback(connection.close)
        try:
            connection.connect()
            link = connection.sock
            with suppress(BrokenPipeError, ConnectionResetError):  # a refusal can come before the body has gone
                connection.request("POST", path, body, {"x-api-key": server.secret})
            response = connection.getresponse()
            if response.status != HTTPStatus.OK:
                raise _refusal(json.load(response)["error"])
        except _CONNECTION_ERRORS as error:
            raise _silence(server) from error
        on_failure.pop_all()
    return link, response


def _call(server: Process, path: str, body: bytes) -> Any:
    link, response = _post(server, path, body)
    with closing(link), response:
        try:
            return json.load(response)
        except _CONNECTION_ERRORS as error:
            raise _silence(server) from error


def _read_events(
    server: Process, link: socket.socket, response: HTTPResponse, outputs: OutputQueue[tuple[Event, Stats]]
) -> None:
    failure: BaseException = _silence(server)
    with closing(link), response:
        try:
            for line in response:
                if not line.startswith(b"data: "):
                    continue
                document = json.loads(line.removeprefix(b"data: "))
                if "error" in document:
                    failure = _refusal(document["error"])
                    break
                outputs.put(read_event(document))
        except Exception as error:  # the reader would otherwise wait for ever
            failure.__cause__ = error
    outputs.put(failure)  # after Done, it is never read


def _silence(server: Process) -> Error:
    return Error(f"The server at {server.url} has stopped answering.")


def _refusal(error: dict[str, Any]) -> Error:
    if error["code"] == "context_length_exceeded":
        return ContextError(f"{error['message']} That is the server's context. --context asks for a longer one.")
    if error["code"] == "insufficient_resources":
        return ResourceError(error["message"])
    if error["type"] in ("invalid_request_error", "request_too_large"):
        return InputError(error["message"])
    return Error(f"The server could not answer: {error['message']}")
