"""Every response validates against the official SDKs' own types, which their clients do not check."""

import json
import time
from functools import cache

import anthropic.types
import openai.types
import openai.types.chat
import openai.types.responses
import pytest
from pydantic import TypeAdapter

from ds4mlx import ResourceError
from tests.server.clients import APIS, Chat, Messages, Responses
from tests.text.scripted import END, calls, invoke, parameter

TYPES = {
    Chat: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    Responses: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    Messages: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
TOOLS = [
    {"type": "function", "name": "read", "parameters": {"type": "object"}},
    {"type": "custom", "name": "note"},
    {"type": "namespace", "name": "a", "description": "", "tools": [{"type": "function", "name": "b"}]},
    {"type": "tool_search", "execution": "client"},
]
HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "tools": TOOLS}
EVERY_CALL = calls(invoke("read"), invoke("note", parameter("input", "a")), invoke("a::b"), invoke("tool_search"))
CASES = {
    "an answer": (f"Hm.</think>Hello.{END}", {}),
    "calls": (f"Hm.</think>On it.{EVERY_CALL}{END}", {}),
    "a broken call": (f"</think>{calls(invoke('read', 'oops'))}{END}", {}),
    "the limit": ("Hm, hm, hm.", {"max_tokens": 3}),
    "a stop string": (f"</think>a, b{END}", {"stop": ","}),
    "a schema": (f"</think>{{}}{END}", {"text": {"format": {"type": "json_schema", "name": "a", "schema": {}}}}),
    "other APIs' spellings": (f"{END}", {"tool_choice": "any", "reasoning": {"effort": 20}, "tools": [{"name": "a"}]}),
}


@cache
def adapter(kind):
    return TypeAdapter(kind)


def validate(kind, documents):
    assert documents
    for document in documents:
        if document.get("type") != "ping":  # the client drops it before it builds an event
            adapter(kind).validate_python(document)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("case", CASES)
def test_documents_and_events(served, api, case):
    served.engine.script, options = CASES[case]
    document, event = TYPES[api]
    validate(document, [served.ask(api.path, HI | options)[1]])
    events = served.events(api.path, HI | options | {"return_progress": True})
    if api is Chat:  # the SDK has no type for a streamed call of a custom tool
        events = [event for event in events if '"custom"' not in json.dumps(event)]
    validate(event, events)


def test_several_choices(served):
    body = HI | {"n": 2, "stream_options": {"include_usage": True}}
    validate(TYPES[Chat][0], [served.ask(Chat.path, body)[1]])
    validate(TYPES[Chat][1], served.events(Chat.path, body))
    validate(openai.types.Completion, [served.ask("/v1/completions", {"prompt": ["a", "b"]})[1]])


def test_a_full_context_is_not_called_max_tokens(served, serve):
    served = serve(context=served.ask("/v1/messages/count_tokens", HI)[1]["input_tokens"] + 2)
    message = anthropic.types.Message.model_validate(served.ask(Messages.path, HI)[1])
    assert message.stop_reason == "model_context_window_exceeded"


def test_keep_alives_and_a_failure(serve):
    def fail(kind, detail):
        time.sleep(0.05)
        raise ResourceError("Out of memory.")

    served = serve(keep_alive=0.005)
    served.engine.executor.fail = fail
    events = served.events(Responses.path, HI)
    validate(TYPES[Responses][1], events)
    assert len(events) > 3 and events[-1]["response"]["error"]["message"] == "Out of memory."
    validate(anthropic.types.ErrorResponse, served.events(Messages.path, HI)[-1:])


def test_models_counts_and_refusals(served):
    models = served.ask("/v1/models", None, method="GET")[1]["data"]
    validate(openai.types.Model, models)
    validate(anthropic.types.ModelInfo, models)
    validate(anthropic.types.MessageTokensCount, [served.ask("/v1/messages/count_tokens", HI)[1]])
    validate(anthropic.types.ErrorResponse, [served.ask(Messages.path, {})[1]])
    validate(openai.types.ErrorObject, [served.ask(Chat.path, {})[1]["error"]])


def test_a_custom_tools_call_is_the_same_streamed_or_not(served):
    served.engine.script = f"</think>{calls(invoke('note', parameter('input', 'a')))}{END}"
    (whole,) = served.ask(Chat.path, HI)[1]["choices"][0]["message"]["tool_calls"]
    (streamed,) = (
        c for event in served.events(Chat.path, HI) for c in event["choices"][0]["delta"].get("tool_calls", ())
    )
    assert whole | {"id": ""} == streamed | {"id": ""} and whole["custom"] == {"name": "note", "input": "a"}
