"""A real server on loopback, in front of a scripted engine."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

import ds4mlx
from ds4mlx.server.server import Server, Settings, listen
from tests.server.clients import connect
from tests.support.scripted import ScriptedEngine


class Served:
    def __init__(self, engine, stack, **settings):
        settings = Settings(port=0, **settings)
        listener = stack.enter_context(listen(settings))
        self.engine, self.port, self._stack = engine, listener.getsockname()[1], stack
        self.server = Server(engine, listener, settings)
        self.running = stack.enter_context(ThreadPoolExecutor(1)).submit(self.server.run)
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
        with closing(self.open(*request, **options)) as connection:
            response = connection.getresponse()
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

    @property
    def options(self):
        """The latest request's GenerationOptions."""
        return self.engine.calls[-1]["options"]

    @property
    def requests(self):
        """All that the engine has been asked."""
        return [(call["request"], call["options"], call["prefill_only"]) for call in self.engine.calls]

    def wait_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def wait_until_idle(self):
        self.wait_until(lambda: not (self.engine.status.running or self.engine.status.waiting))


def scripted(stack, folder, context=4096, **settings):
    """A server whose engine runs one reply at a time."""
    return Served(stack.enter_context(ScriptedEngine(folder, context, max_sequences=1)), stack, **settings)


@pytest.fixture
def serve(v41_tiny):
    with ExitStack() as stack:
        yield lambda folder=v41_tiny, **settings: scripted(stack, folder, **settings)


@pytest.fixture(scope="module")
def _shared(v41_tiny):
    with ExitStack() as stack:
        yield scripted(stack, v41_tiny)


@pytest.fixture
def served(_shared):
    """A server with the default settings, which the tests of a module share."""
    yield _shared
    _shared.engine.executor.hold_prefill = False
    _shared.wait_until_idle()
    _shared.engine.reset()


@pytest.fixture(scope="module")
def real(small):
    """A server in front of a real engine with random weights."""
    with ExitStack() as stack:
        yield Served(stack.enter_context(ds4mlx.load(small)), stack)
