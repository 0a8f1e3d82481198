"""`ds4mlx serve` as a process, with the demo model."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from ds4mlx.cli import main
from tests.server.clients import APIS, Chat, connect

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = [{"function": {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}}]


@contextmanager
def serving(*flags, stop=signal.SIGTERM):
    command = [sys.executable, "-m", "ds4mlx", "serve", "--port", "0", "--temperature", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (address := re.search(r"http://\S+", said)):
                said += process.stderr.readline() or pytest.fail(said)
            yield address[0]
            process.send_signal(stop)
            assert "Traceback" not in process.communicate(timeout=60)[1]
            assert process.returncode == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with serving() as address:
        yield address


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_a_tool_round_trip(url, api, stream):
    with connect(api, url) as client:
        talk = api(client, stream, WEATHER)
        first = talk.say("What is the weather in Paris?")
        assert [call[1:] for call in first.calls] == [("get_weather", {"city": "Paris"})]
        second = talk.report(first, "Sunny, 22°C")
    assert (second.text, second.reason) == ("In Paris it is sunny and 22 degrees.", api.stop)
    assert second.cached_tokens >= first.prompt_tokens + first.generated_tokens - 1  # the end token is not run


def test_each_turn_of_an_agent_loop_prefills_only_what_is_new(url):
    with connect(Chat, url) as client:
        talk, held = Chat(client, True, WEATHER), 0
        for turn in range(10):
            if turn % 2 == 0:
                answer = talk.say("What is the weather in Paris?", max_tokens=100)
                talk.history[-1].pop("reasoning_content", None)  # as many clients do
            else:
                answer = talk.report(answer, "Sunny, 22°C", max_tokens=100)
            assert answer.cached_tokens >= held
            held = answer.prompt_tokens + answer.generated_tokens - 1
            Chat(client).say(f"Give chat {turn} a title.", max_tokens=2)


def test_a_seed_repeats_a_reply(url):
    with connect(Chat, url) as client:
        first, again, other = (Chat(client).say("Hi", temperature=2, seed=s, max_tokens=12) for s in (1, 1, 2))
    assert (first.reasoning, first.text) == (again.reasoning, again.text) != (other.reasoning, other.text)


def test_prefixes_outlive_the_process_unless_told_not_to(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cached = []
    for flags in ["--no-disk-cache"], [], []:
        with serving(*flags, stop=signal.SIGINT) as address, connect(Chat, address) as client:
            answer = Chat(client, tools=WEATHER).say("Hello!", max_tokens=2)
            cached.append(answer.cached_tokens)
    assert cached[:2] == [0, 0]
    assert cached[2] >= answer.prompt_tokens - 16


def test_another_address_needs_a_key_before_anything_is_loaded(capsys):
    assert main(["serve", "no-such-model", "--host", "0.0.0.0", "--port", "0"]) == 1
    assert "--api-key" in capsys.readouterr().err
