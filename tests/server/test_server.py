import gc
import itertools
import json
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import IncompleteRead
from pathlib import Path
from queue import Queue

import anthropic
import openai
import pytest

from ds4mlx import Error, InputError, ResourceError
from ds4mlx.server.response import Job
from ds4mlx.server.server import Settings, listen
from tests.server.clients import APIS, Chat, Messages, Responses
from tests.server.conftest import Served
from tests.support.scripted import ScriptedEngine
from tests.text.scripted import END

HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}
BAN = "[METAL] Command buffer execution failed: Ignored (00000004:kIOGPUCommandBufferCallbackErrorSubmissionsIgnored)"


def occupy(served, path=Chat.path, stream=True, **options):
    """Starts a request whose prefill goes on until it is told to end."""
    served.engine.executor.hold_prefill = True
    connection = served.open(path, HI | {"stream": stream} | options)
    served.wait_until(lambda: served.engine.status.running)
    return connection


def fail(kind, detail):
    raise ResourceError("Out of memory.")


@pytest.mark.parametrize(
    ("path", "stream", "filler"),
    [
        (Chat.path, True, b": keep-alive\n"),
        (Messages.path, True, b"event: ping\n"),
        (Responses.path, True, b"event: response.in_progress\n"),
        (Chat.path, False, b"\n"),
    ],
)
def test_keep_alives_flow_during_prefill(serve, path, stream, filler):
    served = serve(keep_alive=0.01)
    response = occupy(served, path, stream).getresponse()
    for _ in range(3):
        assert filler in iter(response.readline, b"")
    served.engine.executor.hold_prefill = False
    assert re.search(rb"Hello\.|\[DONE\]|message_stop", response.read())


def test_a_response_is_announced_while_it_waits_its_turn(served):
    occupy(served)
    waiting = served.open(Responses.path, HI | {"stream": True}).getresponse()
    assert waiting.readline() == b"event: response.created\n"
    served.engine.executor.hold_prefill = False
    rest = waiting.read()
    assert b"event: response.completed" in rest and b"event: response.created" not in rest


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_pass_over_keep_alives(serve, api, stream):
    served = serve(keep_alive=0.005)
    served.engine.script = lambda prompt: time.sleep(0.05) or f"</think>Hello.{END}"  # while the request is read
    served.engine.executor.step_seconds = 0.01
    assert api(served.client(api), stream).say("Hi").text == "Hello."


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_work(serve, stream):
    served = serve()
    occupy(served, stream=stream).close()
    served.wait_until_idle()
    assert not served.engine.executor.log


def test_a_disconnect_starts_none_of_the_waiting_choices(served):
    occupy(served, n=20).close()
    served.wait_until_idle()
    assert len(served.engine.calls) == 1


def test_the_queue_is_bounded_and_leavers_give_up_their_place(serve):
    served = serve(queue=1)
    occupy(served)
    waiting = served.open(Chat.path, HI | {"stream": True})
    assert waiting.getresponse().status == 200
    status, reply = served.ask(Messages.path, HI)
    assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
    assert served.ask("/health", None, method="GET")[0] == 200
    waiting.close()
    attempts = (served.open(Chat.path, HI | {"stream": True}).getresponse() for _ in range(100))
    response = next(response for response in attempts if response.status == 200)
    served.engine.executor.hold_prefill = False
    assert response.read().endswith(b"[DONE]\n\n")


def test_shutdown_answers_the_running_and_the_waiting(serve):
    served = serve()
    running, waiting = occupy(served, stream=False), served.open(Messages.path, HI | {"stream": True}).getresponse()
    served.server.stop()
    assert running.getresponse().status == 503
    assert waiting.read().startswith(b"event: error\n")
    served.running.result(30)
    served.wait_until_idle()


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_generation_raises_in_the_client_and_the_server_goes_on(served, api, stream):
    works, served.engine.executor.fail = served.engine.executor.fail, fail
    with pytest.raises((openai.APIError, anthropic.APIError), match="Out of memory"):
        api(served.client(api), stream).say("Hi")
    served.engine.executor.fail = works
    assert api(served.client(api), stream).say("Hi").text == "Hello."


def test_a_failure_after_keep_alives_is_not_taken_for_success(serve):
    served = serve(keep_alive=0.01)
    served.engine.executor.fail = fail
    response = occupy(served, stream=False).getresponse()
    served.engine.executor.hold_prefill = False
    with pytest.raises(IncompleteRead) as broken:
        response.read()
    assert "Out of memory" in json.loads(broken.value.partial)["error"]["message"]


@pytest.mark.slow
def test_many_clients_get_their_own_replies_in_flat_memory(serve):
    served = serve()
    served.engine.script = lambda prompt: f"</think>{re.search('#[0-9]+', prompt)[0] * 9}{END}"
    clients = {api: served.client(api) for api in APIS}

    def visit(number):
        api, stream = APIS[number % 3], number % 2 == 0
        if number % 5 == 0:
            question = [{"role": "user", "content": f"#{number}"}]
            served.open(api.path, {"messages": question, "input": question, "stream": stream}).close()
        elif number % 7 == 0:
            assert served.ask(api.path, json.dumps(HI)[: number % 40])[0] == 400
        else:
            assert api(clients[api], stream).say(f"#{number}").text == f"#{number}" * 9

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(visit, range(200)))
    visit(1)  # by its end, all before it have left the queue
    gc.collect()
    assert sum(type(thing) is Job for thing in gc.get_objects()) <= 1  # `isinstance` fails on a dead weak proxy


def test_large_bodies_and_unknown_routes_are_refused(serve):
    served = serve(body_limit=100)
    assert served.ask(Chat.path, b" " * 101)[0] == 413
    assert served.ask(Chat.path, iter([b" " * 60, b" " * 60]))[0] == 413  # no length is declared
    assert served.ask("/v2/chat/completions", HI)[0] == 404
    status, refusal = served.ask(Chat.path, None, method="GET")
    assert status == 405 and "takes POST at /v1/chat/completions" in refusal["error"]["message"]


def test_listening_is_refused_with_a_remedy(served):
    for settings, remedy in (
        (Settings("0.0.0.0", 0), "--api-key"),
        (Settings("", 0), "--api-key"),
        (Settings(port=0, api_key=" "), "empty"),
        (Settings(port=1 << 16), "65535"),
        (Settings(port=served.port), "another --port"),
    ):
        with pytest.raises(InputError, match=remedy):
            listen(settings)


@pytest.mark.parametrize("base", ["", "/v1", "/beta", "/anthropic", "/anthropic/v1"])
def test_the_apis_answer_at_deepseeks_base_paths(served, base):
    for path in "/chat/completions", "/completions", "/responses", "/messages", "/messages/count_tokens":
        assert served.ask(base + path, HI | {"prompt": "Hi"})[0] == 200
    assert served.ask(f"{base}/models", None, method="GET")[0] == 200
    assert served.ask(f"{base}/messages", {})[1]["type"] == "error"  # Anthropic's shape


def test_the_server_is_in_use_from_a_post_until_its_answer_ends(serve):
    uses = Queue()

    @contextmanager
    def in_use():
        uses.put("begun")
        yield
        uses.put("ended")

    served = serve(in_use=in_use)
    served.ask("/health", None, method="GET")
    response = occupy(served).getresponse()
    assert (uses.get_nowait(), uses.empty()) == ("begun", True)
    served.engine.executor.hold_prefill = False
    response.read()
    assert uses.get(timeout=30) == "ended"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_is_slow_to_read_is_kept_alive_and_holds_up_no_other(serve, stream):
    served = serve(keep_alive=0.01)
    released = threading.Event()
    served.engine.script = lambda prompt: ("Slow" not in prompt or released.wait(30)) and f"</think>Hello.{END}"
    slow = {"messages": [{"role": "user", "content": "Slow"}], "stream": stream}
    large = [served.open(Chat.path, json.dumps(slow) + " " * (2 << 20)).getresponse() for _ in range(2)]
    leaver = served.open(Chat.path, slow)
    with leaver.getresponse() as response:
        assert ("event-stream" in response.getheader("content-type"), response.readline()) == (stream, b"\n")
    leaver.close()
    assert served.ask(Chat.path, HI)[0] == 200 and len(served.engine.calls) == 1
    released.set()
    assert all(b'"finish_reason":"stop"' in response.read() for response in large)
    served.wait_until(lambda: len(served.engine.calls) == 4)
    served.wait_until_idle()


def test_a_short_request_is_answered_while_a_long_one_runs(v41_tiny):
    with ExitStack() as stack:
        served = Served(stack.enter_context(ScriptedEngine(v41_tiny, context=1 << 20)), stack)
        served.engine.script = lambda prompt: itertools.repeat(30) if "Long" in prompt else END
        served.open("/v1/completions", {"prompt": "Long", "max_tokens": 1 << 20})
        served.wait_until(lambda: served.engine.status.running)
        assert served.ask(Chat.path, HI)[0] == 200 and served.engine.status.running == 1


def assert_unhealthy_and_then_gone(served, words):
    for status, reply in served.ask("/health", None, method="GET"), served.ask(Chat.path, HI):
        assert status == 503 and words in reply["error"]["message"]
    served.server.stop()
    with pytest.raises(Error, match="The server has stopped"):
        served.running.result(30)


def test_health_reports_a_ban_from_the_gpu(serve):
    def ban(kind, detail):
        raise RuntimeError(BAN)

    served = serve(health_seconds=30)
    served.engine.executor.fail = ban
    assert served.ask(Chat.path, HI)[0] == 500
    served.wait_until(lambda: served.engine.status.failure)
    assert_unhealthy_and_then_gone(served, "engine has failed")


@pytest.mark.parametrize("change", [Path.touch, Path.unlink])
def test_health_reports_changed_weights_and_an_idle_server_exits(serve, v41_tiny, tmp_path, change):
    folder = shutil.copytree(v41_tiny, tmp_path / "model")
    asked, idle = serve(folder, health_seconds=30), serve(folder, health_seconds=0.01)
    assert asked.ask("/health", None, method="GET")[0] == 200
    change(next(folder.glob("*.safetensors")))
    assert_unhealthy_and_then_gone(asked, "files have changed")
    with pytest.raises(Error, match="files have changed"):
        idle.running.result(30)


def test_the_mac_is_kept_awake_during_a_reply_and_no_longer(served, monkeypatch):
    held = threading.Lock()
    monkeypatch.setattr("ds4mlx.server.response.awake", lambda: held)
    served.engine.executor.hold_prefill = True
    connection = served.open("/v1/completions", {"prompt": "Once upon a time"})
    served.wait_until(held.locked)
    connection.close()
    served.wait_until(lambda: not held.locked())
