"""A real server on loopback, in front of a scripted token source."""

import json
import threading
from contextlib import ExitStack
from http.client import HTTPConnection

import pytest

import ds4mlx
from ds4mlx.server.server import Server, Settings, listen
from tests.server.clients import connect
from tests.support.scripted import ScriptedEngine, open_tokenizer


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

    def events(self, path, body):
        """The JSON events of a streamed response."""
        response = self.open(path, body | {"stream": True}).getresponse()
        text = response.read().decode()
        assert response.status == 200, text
        return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]

    @property
    def prompt(self):
        """The text of the latest request's prompt."""
        return self.engine.calls[-1]["prompt"]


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


@pytest.fixture(scope="module")
def real(small):
    """A server in front of a real engine with random weights."""
    with ExitStack() as stack:
        yield Served(stack.enter_context(ds4mlx.load(small)), stack)
