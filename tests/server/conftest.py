"""A real server on loopback, in front of a scripted token source."""

import json
import threading
from contextlib import ExitStack
from http.client import HTTPConnection

import pytest

from ds4mlx.engine.events import Progress
from ds4mlx.errors import InputError
from ds4mlx.server.server import Server, Settings, listen
from tests.server.clients import connect
from tests.text.scripted import END, open_tokenizer, sampled


class ScriptedEngine:
    """Answers with `script`: a text, ids, or a function from the prompt's text to either."""

    name = "scripted"
    max_sequences = 1
    failure = None
    occupancy = (0, 0, 0.0)

    def __init__(self, tokenizer):
        self.tokenizer, self.context = tokenizer, 4096
        self.script = f"Hm.</think>Hello.{END}"
        self.prefilling = False  # while set, prefill goes on
        self.started, self.closed = threading.Event(), threading.Event()
        self.calls = []
        self.held = []
        self.queue = []  # the first is running

    def session(self):
        return ScriptedSession(self)


class ScriptedSession:
    """Replies run one at a time, in order of arrival."""

    def __init__(self, engine):
        self.engine, self.cancelled = engine, threading.Event()

    def _cancel(self):
        self.cancelled.set()

    def decode(self, ids, params, stats, *, max_tokens, draft):
        queue = self.engine.queue
        queue.append(self)
        try:
            while queue[0] is not self:
                if self.cancelled.wait(0.005):
                    raise InputError("Cancelled.")
            yield from self._reply(ids, params, stats, max_tokens)
        finally:
            queue.remove(self)

    def _reply(self, ids, params, stats, max_tokens):
        engine = self.engine
        engine.calls.append({"prompt": engine.tokenizer.decode(ids), "sampler": params, "max_tokens": max_tokens})
        stats.cached_tokens = len(engine.held) if ids[: len(engine.held)] == engine.held else 0
        engine.held = list(ids)
        engine.started.set()
        try:
            yield Progress(0, len(ids))
            while engine.prefilling:
                self.cancelled.wait(0.005)
                yield Progress(0, len(ids))
            reply = engine.script(engine.calls[-1]["prompt"]) if callable(engine.script) else engine.script
            for token in (sampled(engine.tokenizer, reply) if isinstance(reply, str) else reply)[:max_tokens]:
                engine.held.append(token)
                yield token
        finally:
            engine.closed.set()


class Served:
    def __init__(self, engine, stack, **settings):
        settings = Settings(port=0, **settings)
        listener = stack.enter_context(listen(settings))
        self.engine, self.port, self._stack = engine, listener.getsockname()[1], stack
        self.server = Server(engine, listener, settings)
        self.thread = threading.Thread(target=self.server.run, name="worker")
        self.thread.start()
        stack.callback(self.thread.join)
        stack.callback(self.server.stop)

    def client(self, api, **options):
        return self._stack.enter_context(connect(api, self.server.url, **options))

    def open(self, path, body, headers=(), method="POST"):
        """Sends a request, and returns its connection."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        self._stack.callback(connection.close)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
        return connection

    def ask(self, *request, **options):
        response = self.open(*request, **options).getresponse()
        return response.status, json.loads(response.read())


@pytest.fixture
def serve(v41_tiny):
    with ExitStack() as stack:
        yield lambda folder=v41_tiny, **settings: Served(ScriptedEngine(open_tokenizer(folder)), stack, **settings)


@pytest.fixture(scope="module")
def _shared(v41_tiny):
    with ExitStack() as stack:
        yield Served(ScriptedEngine(open_tokenizer(v41_tiny)), stack)


@pytest.fixture
def served(_shared):
    """A server with the default settings, which the tests of a module share."""
    _shared.engine.__init__(_shared.engine.tokenizer)
    return _shared
