"""`chat`, `generate` and `stop` beside a real `ds4mlx serve` of the demo."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import PIL.Image
import pydantic
import pytest

import ds4mlx
from ds4mlx import chats, hub
from ds4mlx.engine.store.prefix_folder import tagged_prefix
from ds4mlx.folders import cache_folder
from ds4mlx.kv_cache import container
from ds4mlx.processes import running_servers
from ds4mlx.server.native import COUNT_PATH, GENERATE_PATH, NativeRequest

SHORT = "--no-think", "--max-tokens", 4


@contextmanager
def serving(*flags):
    command = [sys.executable, "-m", "ds4mlx", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while not (ready := [each for each in running_servers() if each.pid == process.pid and each.context]):
                assert process.poll() is None
                time.sleep(0.05)
            yield ready[0]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", cache)
        with serving("--api-key", "sésame", "--context", "512", "--max-tokens", "1", "--top-k", "1") as record:
            patch.undo()
            yield cache, record


@pytest.fixture
def server(shared, home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", shared[0])
    return shared[1]


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr("ds4mlx.load", lambda *_, **__: pytest.fail("weights were loaded"))


def test_generate_loads_nothing_and_gives_the_ids_of_a_local_run(run, server, request):
    line = "generate", "-p", "Which Mac?", "--json", "--seed", 7, "--temp", 3, "--max-tokens", 8
    local = run(*line, "--local")
    request.getfixturevalue("no_loading")
    remote = run(*line)
    assert f"Using the server at {server.url}" in remote.err and "server" not in local.err
    replies = [json.loads(result.out) for result in (local, remote)]
    assert replies[0].pop("stats").keys() == replies[1].pop("stats").keys()
    assert replies[0] == replies[1] and len(replies[0]["token_ids"]) == 8


@pytest.mark.parametrize(
    "line", ["generate -p a --dtype float32", "chat --local", "chat --no-save", "chat --context 999"]
)
def test_some_flags_load_a_copy(run, server, scripted, line):
    assert "server" not in run(*line.split()).err and scripted.source == "demo"


def test_another_models_server_is_passed_over(run, server, scripted, v41_tiny):
    run("chat", v41_tiny)
    assert scripted.source == str(v41_tiny)


def test_a_chat_through_the_server(run, server, no_loading, tmp_path):
    (tmp_path / "long.txt").write_text("1 " * 400)
    lines = ["Hello", f"/read {tmp_path}/long.txt", "1 " * 400, "/undo"]
    first = run("chat", *SHORT, stdin="\n".join(lines))
    assert "a toy" in first.err and "long.txt is too large" in first.err and "That message was not sent" in first.err
    second = run("chat", "--resume", stdin="Thanks\n/stats")
    assert second.status == 0 and " cached" in second.err and " 0 cached" not in second.err
    saved = chats.latest()
    assert [message["content"] for message in saved.messages] == ["Hello", first.out[:-1], "Thanks", second.out[:-1]]
    with container.reading(saved.path) as file:
        assert file.state() is None


def test_a_chat_that_needs_a_longer_context_than_the_servers_loads_a_copy(run, server, scripted):
    run("chat", "--context", 600, stdin="Hello")
    assert "server" not in run("chat", "--resume").err and scripted.options["context"] == 600


def test_a_prompt_over_the_servers_context_says_whose_that_is(run, server, no_loading):
    result = run("generate", "-p", "1 " * 400)
    assert result.status == 1 and "the server's context. --context asks" in result.err


def test_connect_generates_with_a_pydantic_class_and_log_probabilities(server, no_loading):
    class Answer(pydantic.BaseModel):
        yes: bool

    with ds4mlx.connect() as engine:
        reply = ds4mlx.generate(engine, "Yes?", schema=Answer, logprobs=2, think=False, seed=0)
        batch = ds4mlx.generate_batch(engine, ["Hello", [5, 6]], max_tokens=2)
        with pytest.raises(ds4mlx.InputError, match="no option called 'beams'"):
            ds4mlx.generate(engine, "a", beams=2)
    assert reply.parsed == Answer.model_validate_json(reply.text) and reply.model == engine.name == hub.DEMO_NAME
    assert [entry.id for entry in reply.logprobs] == reply.token_ids and reply.logprobs[0].top[1].token
    assert [len(each.token_ids) for each in batch] == [2, 2] and running_servers() == [server]


def test_a_servers_thinking_can_be_ended_and_closing_the_stream_cancels(server):
    bias = {5: 100}  # so that the reasoning would not end by itself
    with ds4mlx.connect() as engine, ds4mlx.stream_generate(engine, "What?", logit_bias=bias) as stream:
        next(event for event in stream if isinstance(event, ds4mlx.Reasoning))
        stream.end_thinking()
        next(event for event in stream if isinstance(event, ds4mlx.Text))
    assert stream.stats.generated_tokens > 0
    while not re.search(r'finished_reason="abort".* 1', ask(server, "GET", "/metrics")[1]):
        time.sleep(0.02)


def test_undo_through_the_server_empties_its_cache_of_the_chat(run, server, no_loading):
    def cached():
        prefix = tagged_prefix("*", None, chats.latest().notes["tag"])
        return list((cache_folder() / "prefixes").glob(f"{prefix}*"))

    run("chat", *SHORT, stdin="My door code is 4821. " * 12)
    assert cached()
    run("chat", "--resume", stdin="/undo")
    assert not cached()


def test_a_batch_through_the_server(run, server, no_loading):
    result = run("generate", "--batch", "-", *SHORT, stdin='"Hello"\n{"prompt": "a", "top_p": 9}\n"Thanks"\n')
    first, refused, last = map(json.loads, result.out.splitlines())
    assert first["text"] and last["text"] and "top_p must be" in refused["error"]


def ask(server, method, path):
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request(method, path, headers={"x-api-key": server.api_key.encode()})
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize("path", [GENERATE_PATH, COUNT_PATH])
def test_the_api_key_alone_does_not_open_the_private_routes(server, path):
    assert ask(server, "POST", path)[0] == 403


def test_text_in_any_script_travels_at_its_own_size():
    request = NativeRequest("привет \udcff" * 100, {})
    assert len(request.to_bytes()) < 1700 and NativeRequest.from_bytes(request.to_bytes()).prompt == request.prompt


def test_a_batch_finds_its_images_from_its_own_folder(run, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PIL.Image.new("RGB", (8, 8)).save("a.png")
    lines = "".join(json.dumps({"prompt": "a", "images": [name]}) + "\n" for name in ("a.png", "b.png"))
    local, remote = (run("generate", "--batch", "-", *SHORT, *flags, stdin=lines) for flags in (["--local"], []))
    errors = [[json.loads(line).get("error") for line in result.out.splitlines()] for result in (local, remote)]
    assert all(map(str.endswith, errors[1], errors[0]))
    assert ["cannot be read" in error for error in errors[1]] == [False, True]


@pytest.mark.slow
def test_stop_ends_a_server_that_ctrl_z_has_suspended(run, monkeypatch):
    monkeypatch.setattr("ds4mlx.processes.STOP_SECONDS", 10)
    with serving() as record:
        os.kill(record.pid, signal.SIGSTOP)
        assert run("stop").status == 0 and not running_servers()


def test_stop_with_no_server(run, server):
    assert run("stop", "--port", 1).out == "No server of yours is running on port 1.\n"
    assert running_servers() == [server]


@pytest.mark.slow
def test_a_chat_outlives_its_server_and_finds_the_next_which_stop_ends(run):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "ds4mlx", "chat", "--no-think", "--temp", "0"]

    def until(words):
        while words not in (line := chat.stderr.readline()):
            assert line

    with serving() as first, subprocess.Popen(command, text=True, bufsize=1, **pipes) as chat:
        chat.stdin.write("What is ds4mlx?\n")
        shown = chat.stdout.read(3)
        os.kill(first.pid, signal.SIGKILL)
        until("has stopped answering")
        chat.stdin.write("Thanks\n")
        until("The server has stopped.")
        asked, half, unanswered = (message["content"] for message in chats.latest().messages)
        assert (asked, unanswered) == ("What is ds4mlx?", "Thanks") and half.startswith(shown)
        with serving() as second:
            chat.stdin.write("/retry\n")
            until("tok/s")
            assert run("stop").out == f"Stopped ds4mlx-demo at {second.url}.\n" and not running_servers()
    assert len(chats.latest().messages) == 4
