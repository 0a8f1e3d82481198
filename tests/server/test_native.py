"""The private routes."""

import json
import math

import pytest

from ds4mlx.client import _refusal
from ds4mlx.errors import ResourceError
from ds4mlx.outputs import Done, Progress, PromptLogprobs, Reasoning, Reply, Stats, Text, TokenLogprob, ToolCall
from ds4mlx.server.errors import report
from ds4mlx.server.native import COUNT_PATH, END_THINKING_PATH, GENERATE_PATH, EventWriter, NativeRequest, read_event

OWNER = {"x-api-key": "owner"}
STATS = Stats(prompt_tokens=3, decode_seconds=0.1)
SCORED = TokenLogprob(7, -0.1, b"\xe4", top=(TokenLogprob(8, -math.inf, b""),))
CALL = ToolCall("c1", "read", "{}")
PARSED = {"half \ud83d": [1, 2.5, None, 10**30, "\ud83d"]}


@pytest.mark.parametrize(
    "event",
    [
        Progress(1, 2),
        PromptLogprobs([SCORED]),
        Reasoning("a\n\n想"),
        Text("a", (SCORED,)),
        CALL,
        Done(Reply("a", "b", [CALL], "tool_calls", [7], STATS, "m", PARSED, [SCORED])),
    ],
    ids=lambda event: type(event).__name__,
)
def test_an_event_is_read_as_it_was_written(event):
    (line,) = EventWriter().write(event, STATS).encode().strip().splitlines()
    read, stats = read_event(json.loads(line.removeprefix(b"data: ")) | {"new": 1})
    assert (type(read), vars(read), stats) == (type(event), vars(event), STATS)


@pytest.mark.parametrize("path", [GENERATE_PATH, COUNT_PATH])
def test_a_wrong_request_is_refused_and_no_path_is_opened(serve, tmp_path, path):
    served = serve(secret="owner")
    (file := tmp_path / "notes.txt").write_text("Mine.")
    for options, words in ({"files": [str(file)]}, "files"), ({"temprature": 1}, "Did you mean"), ([], "JSON object"):
        status, reply = served.ask(path, {"prompt": "Hi", "options": options}, OWNER)
        assert status == 400 and words in reply["error"]["message"]


def test_thinking_can_be_ended_by_a_requests_id(serve):
    served = serve(secret="owner")
    served.engine.script = "Hm, " * 200
    served.engine.executor.samples = served.engine.executor.hold_prefill = True
    request = NativeRequest("Hi", {"max_tokens": 4, "temperature": 0}, id="a")
    response = served.open(GENERATE_PATH, request.to_bytes(), OWNER).getresponse()
    assert [served.ask(END_THINKING_PATH, {"id": name}, OWNER)[1]["found"] for name in "ba"] == [False, True]
    served.engine.executor.hold_prefill = False
    *_, last = (line[6:] for line in response if line.startswith(b"data: "))
    reply = read_event(json.loads(last))[0].reply
    assert reply.text and not reply.reasoning


def test_a_lack_of_memory_reaches_a_client_as_the_same_error():
    document = report(ResourceError("The GPU ran out of memory."), GENERATE_PATH).document(GENERATE_PATH)
    assert isinstance(_refusal(document["error"]), ResourceError)
