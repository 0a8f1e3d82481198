"""`ds4mlx serve` as a process, with the demo model."""

import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import pytest

from demo.conversations import TOPICS
from ds4mlx.cli import main
from ds4mlx.processes import Registration
from tests.server.clients import APIS, Chat, Messages, Responses, connect

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = [{"function": {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}}]


@dataclass
class Process:
    url: str
    pid: int
    log: Path

    def open(self, path, body):
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=300)
        connection.request("POST", path, body, {"x-api-key": "unused"})  # the key of the clients, and so their cache
        return closing(connection)

    def megabytes(self):
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.pid)])) / 1024


@contextmanager
def serving(folder, *flags, stop=signal.SIGTERM):
    # Not quite greedy, since a greedy request takes from the cache only what a prefill has put there.
    command = [sys.executable, "-m", "ds4mlx", "serve", "demo", "--port", "0", "--temp", "0.01", *map(str, flags)]
    log = folder / "log"
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            while not (address := re.search(r"(http://\S+) with", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield Process(address[1], process.pid, log)
            process.send_signal(stop)
            assert process.wait(120) == 0
            assert "Traceback" not in log.read_text()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving(folder, "--cache-dir", folder / "prefixes") as process:
        yield process


@pytest.fixture
def chat(server):
    with connect(Chat, server.url) as client:
        yield client


def held_after(answer):
    return answer.prompt_tokens + answer.generated_tokens - 1  # the last token is chosen, but not run


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_a_tool_round_trip(server, api, stream):
    with connect(api, server.url) as client:
        talk = api(client, stream, WEATHER)
        first = talk.say("What is the weather in Paris?")
        assert [call[1:] for call in first.calls] == [("get_weather", {"city": "Paris"})]
        second = talk.report(first, "Sunny, 22°C")
    assert (second.text, second.reason) == ("In Paris it is sunny and 22 degrees.", api.stop)
    assert second.cached_tokens >= held_after(first)


@pytest.mark.slow
@pytest.mark.parametrize("api", [Chat, Responses, Messages])
def test_each_turn_of_an_agent_loop_prefills_only_what_is_new(server, api):
    with connect(api, server.url) as client:
        talk, held = api(client, True, WEATHER), 0
        for turn, city in enumerate(["Oslo", "Rome", "Tokyo", "Berlin", "London"]):
            calling = talk.say(f"What is the weather in {city}?")
            assert calling.calls and calling.cached_tokens >= held
            talk.history[-1].pop("reasoning_content", None)  # as many clients of Chat Completions do
            api(client).say(f"Give chat {turn} a title.", **{api.limit: 1})
            answer = talk.report(calling, "Sunny, 22°C")
            assert answer.text and answer.cached_tokens >= held_after(calling)
            api(client).say(f"Summarize chat {turn}.", **{api.limit: 1})
            held = held_after(answer)


def test_dropped_reasoning_a_retry_and_an_edit_cost_only_the_last_turn(chat):
    talk = Chat(chat)
    first = talk.say("What is MLX?")
    question = talk.say("Thanks!", max_tokens=2)  # without tools, the prompt leaves out the first reply's reasoning
    assert question.cached_tokens >= first.prompt_tokens - 1
    del talk.history[-1]
    retry = talk.send(max_tokens=2)
    assert (retry.reasoning, retry.cached_tokens) == (question.reasoning, retry.prompt_tokens - 1)
    del talk.history[-2:]
    assert talk.say("Bye!", max_tokens=2).cached_tokens > first.prompt_tokens + 10  # the first answer is still held


def test_a_disconnect_keeps_the_prefix(server, chat):
    messages = [{"role": "user", "content": "Tell me a bedtime story."}]
    with server.open(Chat.path, json.dumps({"messages": messages, "stream": True})) as connection:
        assert any(re.search(rb'"reasoning_content":"\w', line) for line in connection.getresponse())
    again = Chat(chat).say(messages[0]["content"], max_tokens=1)
    assert again.cached_tokens == again.prompt_tokens - 1


def test_characters_that_span_tokens_stream_whole(chat):
    answer = Chat(chat, stream=True).say("Say hello in Chinese.", reasoning_effort="none")
    assert answer.text == TOPICS["chinese"]["answers"][0]


@pytest.mark.slow
def test_a_seed_repeats_a_reply(chat):
    first, again, other = (Chat(chat).say("Hi", temperature=2, seed=seed, max_tokens=60) for seed in (1, 1, 2))
    assert (first.reasoning, first.text) == (again.reasoning, again.text) != (other.reasoning, other.text)


@pytest.mark.slow
def test_200_requests_from_16_clients(tmp_path):
    topics = [TOPICS[name] for name in ("project", "identity", "server", "speed", "mlx", "engram", "dspark")]

    def visit(number):
        api, stream, topic = APIS[number % 3], number % 2 == 0, topics[number % 7]
        question = [{"role": "user", "content": topic["questions"][0]}]
        body = json.dumps({"messages": question, "input": question, "stream": stream})
        if number % 5 == 0:
            with server.open(api.path, body) as connection:
                if stream:  # leaves during the reply; the others leave from the queue
                    assert any(b"delta" in line for line in connection.getresponse())
        elif number % 11 == 0:
            with server.open(api.path, body[: number % 50]) as connection:
                assert connection.getresponse().status == 400
        else:
            answer = api(clients[api], stream).say(topic["questions"][0], **{api.limit: 8})
            assert len(answer.text) > 10 and topic["answers"][0].startswith(answer.text)

    with serving(tmp_path, "--no-think") as server, ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        clients = {api: stack.enter_context(connect(api, server.url)) for api in APIS}
        list(pool.map(visit, range(50)))
        warm = server.megabytes()
        list(pool.map(visit, range(50, 200)))
        print(f"{warm:.1f} MB after 50 requests, {server.megabytes():.1f} MB after 200")
        assert server.megabytes() < warm + 25
        assert "cancelled" in server.log.read_text()


@pytest.mark.slow
def test_prefixes_outlive_the_process_unless_told_not_to(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cached = []
    for flags in ["--no-disk-cache"], [], []:
        with serving(tmp_path, *flags, stop=signal.SIGINT) as server, connect(Chat, server.url) as client:
            answer = Chat(client, tools=WEATHER).say("Hello!", max_tokens=2)
            cached.append(answer.cached_tokens)
    assert cached == [0, 0, answer.prompt_tokens - 1]


def test_another_address_needs_a_key(capsys):
    assert main(["serve", "demo", "--host", "0.0.0.0", "--port", "0"]) == 1
    assert "--api-key" in capsys.readouterr().err


def test_a_second_serve_names_the_server_that_has_its_port(capsys):
    with Registration() as record:
        record.update(url="http://127.0.0.1:8080", model="first")
        assert main(["serve", "demo", "--detach"]) == 1
    assert "serving first at http://127.0.0.1:8080 already" in capsys.readouterr().err
