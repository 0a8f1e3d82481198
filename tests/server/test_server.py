import gc
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import IncompleteRead
from queue import Queue

import anthropic
import openai
import pytest

from ds4mlx import InputError, ResourceError
from ds4mlx.server.server import Settings, listen
from ds4mlx.server.worker import Job
from tests.server.clients import APIS, Chat, Messages, Responses
from tests.text.scripted import END

HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}


def occupy(served, path=Chat.path, stream=True):
    """Starts a request whose prefill goes on until it is told to end."""
    served.engine.prefilling = True
    connection = served.open(path, HI | {"stream": stream})
    assert served.engine.started.wait(30)
    return connection


def fail(prompt):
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
    served.engine.prefilling = False
    assert re.search(rb"Hello\.|\[DONE\]|message_stop", response.read())


def test_a_response_is_announced_while_it_waits_its_turn(served):
    occupy(served)
    waiting = served.open(Responses.path, HI | {"stream": True}).getresponse()
    assert waiting.readline() == b"event: response.created\n"
    served.engine.prefilling = False
    rest = waiting.read()
    assert b"event: response.completed" in rest and b"event: response.created" not in rest


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_pass_over_keep_alives(serve, api, stream):
    served = serve(keep_alive=0.005)
    served.engine.script = lambda prompt: served.engine.closed.wait(0.05) or f"</think>Hello.{END}"
    assert api(served.client(api), stream).say("Hi").text == "Hello."


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_work(served, stream):
    occupy(served, stream=stream).close()
    assert served.engine.closed.wait(30)


def test_a_disconnect_starts_none_of_the_waiting_choices(serve, caplog):
    caplog.set_level("INFO", "ds4mlx.server")
    served = serve()
    served.engine.prefilling = True
    connection = served.open(Chat.path, HI | {"n": 20})
    assert served.engine.started.wait(30)
    connection.close()
    assert served.engine.closed.wait(30)
    served.server.stop()
    served.thread.join(30)
    assert caplog.text.count("cancelled") == 1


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
    served.engine.prefilling = False
    assert response.read().endswith(b"[DONE]\n\n")
    assert len(served.engine.calls) == 2


def test_shutdown_answers_the_running_and_the_waiting(serve):
    served = serve()
    running, waiting = occupy(served, stream=False), served.open(Messages.path, HI | {"stream": True}).getresponse()
    served.server.stop()
    assert running.getresponse().status == 503
    assert waiting.read().startswith(b"event: error\n")
    served.thread.join(30)
    assert served.engine.closed.is_set() and not served.thread.is_alive()


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_generation_raises_in_the_client_and_the_server_goes_on(served, api, stream):
    script, served.engine.script = served.engine.script, fail
    with pytest.raises((openai.APIError, anthropic.APIError), match="Out of memory"):
        api(served.client(api), stream).say("Hi")
    served.engine.script = script
    assert api(served.client(api), stream).say("Hi").text == "Hello."


def test_a_failure_after_keep_alives_is_not_taken_for_success(serve):
    served = serve(keep_alive=0.01)
    served.engine.script = fail
    response = occupy(served, stream=False).getresponse()
    served.engine.prefilling = False
    with pytest.raises(IncompleteRead):
        response.read()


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
    assert sum(isinstance(thing, Job) for thing in gc.get_objects()) <= 1


def test_large_bodies_and_unknown_routes_are_refused(serve):
    served = serve(body_limit=100)
    assert served.ask(Chat.path, b" " * 101)[0] == 413
    assert served.ask(Chat.path, iter([b" " * 60, b" " * 60]))[0] == 413  # no length is declared
    assert served.ask("/v2/chat/completions", HI)[0] == 404
    assert served.ask(Chat.path, None, method="GET")[0] == 405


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
    served.engine.prefilling = False
    response.read()
    assert uses.get(timeout=30) == "ended"
