"""The server in front of a real engine: many clients at once, and its metrics."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

import ds4mlx
from ds4mlx.engine.machine import raise_file_limit
from tests.server.conftest import Served

PATH = "/v1/completions"


@pytest.fixture
def served(small):
    with ExitStack() as stack:
        engine = stack.enter_context(ds4mlx.load(small))
        yield Served(engine, stack)


def body(number, max_tokens=4, **more):
    return {"prompt": [20 + number], "seed": number, "max_tokens": max_tokens, "ignore_eos": True, **more}


def test_clients_at_once_get_the_replies_that_they_get_alone_and_the_metrics_count_them(served):
    def ask(number):
        return served.ask(PATH, body(number))[1]["choices"][0]["text"]

    with ThreadPoolExecutor(6) as clients:
        assert list(clients.map(ask, range(6))) == [ask(number) for number in range(6)]
    response = served.open("/metrics", None, method="GET").getresponse()
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    samples = dict(line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[0] != "#")
    model = f'model_name="{served.engine.name}"'
    assert samples[f"vllm:generation_tokens_total{{{model}}}"] == "48.0"
    assert samples[f'vllm:request_success_total{{finished_reason="length",{model}}}'] == "12.0"
    assert samples[f'vllm:time_to_first_token_seconds_bucket{{le="+Inf",{model}}}'] == "12.0"
    assert samples[f"vllm:num_requests_running{{{model}}}"] == "0.0"


@pytest.mark.slow
def test_seeded_choices_differ_and_repeat_in_any_company_and_each_streams_to_its_own_end(served):
    request = body(0, 8, n=4, temperature=2)
    whole = served.ask(PATH, request)[1]
    texts = [choice["text"] for choice in whole["choices"]]
    assert len(set(texts)) == 4 and [choice["index"] for choice in whole["choices"]] == [0, 1, 2, 3]
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (1, 32)
    assert served.ask(PATH, request | {"n": 1})[1]["choices"][0]["text"] == texts[0]

    stop = next(character for character in texts[2] if character not in texts[0])
    served.open(PATH, body(1, 30))
    streamed = request | {"stop": stop, "stream": True, "stream_options": {"include_usage": True}}
    *events, done = served.open(PATH, streamed).getresponse().read().decode().strip().split("\n\n")
    *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events if event.startswith("data:"))
    for index, text in enumerate(texts):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert "".join(choice["text"] for choice in own) == text.partition(stop)[0]
        assert own[-1]["finish_reason"] == ("stop" if stop in text else "length")
    assert (usage["choices"], usage["usage"]["prompt_tokens"], done) == ([], 1, "data: [DONE]")


def test_a_list_of_prompts_gets_the_replies_that_each_gets_alone(served):
    prompts = [[20], [21, 22], [23]]
    alone = [served.ask(PATH, body(0, prompt=prompt))[1]["choices"][0]["text"] for prompt in prompts]
    together = served.ask(PATH, body(0, prompt=prompts, n=2))[1]
    assert [choice["text"] for choice in together["choices"][::2]] == alone
    assert together["usage"]["prompt_tokens"] == 4


@pytest.mark.slow
def test_with_256_descriptors_300_requests_at_once_get_only_200_and_429(small):
    serve = [sys.executable, "-m", "ds4mlx", "serve", small, "--port", "0", "--expert-slots", "4"]
    command = ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *serve]
    raise_file_limit()  # for the clients
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(301) as threads:
        try:
            url = next(word for line in server.stderr for word in line.split() if word.startswith("http"))
            log = threads.submit(server.stderr.read)

            def ask(number):
                with closing(HTTPConnection(url.split("/")[2], timeout=300)) as connection:
                    connection.request("POST", PATH, json.dumps(body(number % 50, 2)))
                    response = connection.getresponse()
                    return response.status, "choices" in json.loads(response.read())

            outcomes = set(threads.map(ask, range(300)))
        finally:
            server.terminate()
        assert (200, True) in outcomes and outcomes <= {(200, True), (429, False)}
        assert "Traceback" not in log.result()
