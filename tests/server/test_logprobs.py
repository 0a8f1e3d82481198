"""Log probabilities in each API's shape."""

import openai.types
import openai.types.chat
import openai.types.responses
import pytest
from pydantic import TypeAdapter

from tests.server.clients import Chat, Responses
from tests.text.scripted import END, TOOLS, calls, invoke

COMPLETIONS = "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}
IDS = list(range(30, 50))


def joined(entries):
    return b"".join(bytes(entry["bytes"]) for entry in entries).decode()


@pytest.mark.parametrize("ending", [END, f" STOP here{END}", calls(invoke("read")) + END])
def test_the_bytes_of_the_entries_are_the_reply(served, ending):
    served.engine.script = f"\n想 🙂\n\nhard\n</think>\n\n你好🙂\n\n< there{ending}"
    body = HI | {"logprobs": True, "stop": " STOP", "tools": TOOLS}
    whole = served.ask(Chat.path, body)[1]
    openai.types.chat.ChatCompletion.model_validate(whole)
    (choice,) = whole["choices"]
    chunks = [event["choices"][0]["logprobs"] or {} for event in served.events(Chat.path, body)]
    for field in "content", "reasoning_content":
        assert joined(choice["logprobs"][field]) == choice["message"][field] != ""
        assert [entry for chunk in chunks for entry in chunk.get(field, ())] == choice["logprobs"][field]

    body = HI | {"include": ["message.output_text.logprobs"], "stop": " STOP", "tools": TOOLS}
    events = served.events(Responses.path, body)
    TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(events)
    (part,) = events[-1]["response"]["output"][1]["content"]
    deltas = [entry for event in events if event["type"].endswith("output_text.delta") for entry in event["logprobs"]]
    assert part["logprobs"] == deltas == choice["logprobs"]["content"]


@pytest.mark.parametrize(
    ("path", "options", "alternatives"),
    [
        (Chat.path, {"logprobs": True}, 0),
        (Chat.path, {"logprobs": True, "top_logprobs": 3}, 3),
        (Chat.path, {"logprobs": 2}, 2),
        (Chat.path, {"logprobs": False, "top_logprobs": 3}, None),
        (Responses.path, {"top_logprobs": 0}, None),
        (Responses.path, {"top_logprobs": 4}, 4),
        ("/v1/messages", {"logprobs": True}, None),
        (COMPLETIONS, {"logprobs": 0}, 0),
        (COMPLETIONS, {"logprobs": False}, None),
    ],
)
def test_each_way_to_ask(served, path, options, alternatives):
    assert served.ask(path, HI | {"prompt": "Hi"} | options)[0] == 200
    assert served.engine.calls[0]["options"].logprobs == alternatives


def test_a_harness_gets_the_models_own_values_whatever_is_cached(real):
    """lm-evaluation-harness sends ids with echo, and sums all from the end of the context up to the last."""
    expected = real.engine.session(shared=False).logprobs(IDS).tolist()[1:]
    body = {"prompt": [IDS], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
    for other in [], IDS, [*IDS[:15], 99]:
        real.ask(COMPLETIONS, {"prompt": other or [99], "max_tokens": 1})
        logprobs = real.ask(COMPLETIONS, body)[1]["choices"][0]["logprobs"]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:-1] == pytest.approx(expected, abs=2e-4)
        assert logprobs["token_logprobs"][-1] == max(logprobs["top_logprobs"][-1].values())


def test_an_echoed_text_with_its_offsets_streamed_or_not(real):
    body = {"prompt": "a中 b", "echo": True, "logprobs": 20, "max_tokens": 0}
    whole = real.ask(COMPLETIONS, body)[1]
    (choice,) = whole["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], whole["usage"]["completion_tokens"]) == ("a中 b", 0)
    assert logprobs["tokens"][:5] == ["", "a", r"bytes:\xe4", r"bytes:\xb8", r"bytes:\xad"]
    assert logprobs["text_offset"][:6] == [0, 0, 1, 2, 2, 2]
    assert all(len(top) >= 20 for top in logprobs["top_logprobs"][1:])  # none is lost for looking like another

    body |= {"max_tokens": 4, "seed": 1}
    (choice,) = real.ask(COMPLETIONS, body)[1]["choices"]
    chunks = [event["choices"][0] for event in real.events(COMPLETIONS, body)]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    for name in "tokens", "text_offset":
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == choice["logprobs"][name]
    openai.types.Completion.model_validate(real.ask(COMPLETIONS, body | {"echo": False})[1])
