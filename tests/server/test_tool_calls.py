"""What a client gets when the model's calls are not quite what it asked for, and calls that are streamed."""

import json
from functools import cache

import pytest

from tests.server.clients import APIS, Chat, Messages, Responses
from tests.support.scripted import allows
from tests.text.scripted import DSML, END, calls, invoke, parameter

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "n": {"type": "integer"}}, "required": ["path"]}
TOOL = {"name": "peek", "description": "Looks.", "parameters": SCHEMA}
PEEK = invoke("peek", parameter("path", "shed"))
PEEKED = ("peek", {"path": "shed"})
DRAFT = "I could try" + calls(invoke("peek", parameter("path", "cellar")))
HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "tools": [TOOL]}

REPLIES = {
    "a call that was only thought about": (f"{DRAFT}\nbut no.</think>I will not.", "I will not.", []),
    "a call that was corrected": (f"{DRAFT}\nNo, the shed.</think>{calls(PEEK)}", "", [PEEKED]),
    "a tag that was mentioned": (f"It opens with `<{DSML} calls>`.</think>It is a tag.", "It is a tag.", []),
    "a last bracket": ("</think>So 2 <", "So 2 <", []),
    "an undeclared tool": (f"</think>{calls(invoke('glance'))}", "", [("glance", {})]),
    "an unquoted string": (f"</think>{calls(invoke('peek', parameter('path', 'shed', 'false')))}", "", [PEEKED]),
    "one bad value in two calls": (
        f"</think>{calls(PEEK, invoke('peek', parameter('n', 'two', 'false')))}",
        "",
        [PEEKED, ("peek", {"n": "two"})],
    ),
    "wrapped arguments": (
        f"</think>{calls(invoke('peek', parameter('arguments', json.dumps(PEEKED[1]), 'false')))}",
        "",
        [PEEKED],
    ),
}


@pytest.fixture(params=["whole", "streamed", "streamed with its calls"])
def talk(request, served, serve):
    """Makes the model say something to a client of an API, and returns the client's answer."""
    served = serve(stream_tool_calls=True) if request.param.endswith("calls") else served

    client = cache(served.client)

    def talk(api, script):
        served.engine.script = script
        return api(client(api), request.param != "whole", [{"function": TOOL}]).say("Hi")

    return talk


@pytest.mark.parametrize("api", APIS)
def test_the_agent_gets_what_the_model_meant(talk, api):
    for name, (script, text, expected) in REPLIES.items():
        answer = talk(api, script + END)
        assert (answer.text, [call[1:] for call in answer.calls]) == (text, expected), name
        assert answer.reason == (api.called if expected else api.stop), name


def test_the_sampler_lets_the_model_name_an_undeclared_tool_but_not_slip_in_the_markup(served):
    served.ask(Chat.path, HI)
    grammar = served.engine.calls[0]["grammar"]
    assert allows(grammar, REPLIES["an undeclared tool"][0] + END)
    assert not allows(grammar, f"</think>\n\n{PEEK}{END}")


def test_text_that_no_client_would_see_is_not_generated(talk):
    assert talk(Chat, f"</think>{calls(PEEK)}{'and more ' * 300}{END}").generated_tokens < 100
    assert talk(Chat, f"</think>\n\n<{DSML} calls>\n<{DSML} oops>{'and more ' * 300}{END}").generated_tokens < 100


def test_strict_tools_rule_out_an_undeclared_one(served):
    served.engine.script = f"</think>{calls(invoke('glance'))}{END}"
    (choice,) = served.ask(Chat.path, HI | {"tools": [TOOL | {"strict": True}]})[1]["choices"]
    assert (choice["finish_reason"], choice["finish_detail"]) == ("length", "invalid_tool_call")
    assert "tool_calls" not in choice["message"]


def argument_pieces(api, events):
    if api is Chat:
        deltas = (call for event in events for call in event["choices"][0]["delta"].get("tool_calls", ()))
        return [call["function"]["arguments"] for call in deltas if "id" not in call]
    if api is Messages:
        return [event["delta"]["partial_json"] for event in events if "partial_json" in event.get("delta", ())]
    return [event["delta"] for event in events if event["type"] == "response.function_call_arguments.delta"]


@pytest.mark.parametrize("api", APIS)
def test_arguments_are_sent_as_they_are_written_only_on_request(served, serve, api):
    streaming = serve(stream_tool_calls=True)
    contents = 'a "long" <file>\n中🙂\\' * 9
    served.engine.script = streaming.engine.script = (
        f"</think>{calls(invoke('peek', parameter('path', contents)))}{END}"
    )
    (whole,) = argument_pieces(api, served.events(api.path, HI))
    pieces = argument_pieces(api, streaming.events(api.path, HI))
    assert json.loads(whole) == {"path": contents}
    assert "".join(pieces) == whole and len(pieces) > 50


@pytest.mark.parametrize(("api", "closing"), [(Messages, "content_block_stop"), (Responses, "output_item.done")])
def test_a_streamed_call_that_is_cut_off_is_never_closed(serve, api, closing):
    served = serve(stream_tool_calls=True)
    served.engine.script = f"</think>{calls(invoke('peek', parameter('path', 'shed ' * 99)))}{END}"
    events = served.events(api.path, HI | {"max_tokens": 90})
    assert argument_pieces(api, events) and api.cut in json.dumps(events[-2:])
    assert not [event for event in events if event["type"].endswith(closing)]


@pytest.mark.parametrize(("sampling", "is_restored"), [({}, True), ({"seed": 1}, False), ({"temperature": 0}, False)])
def test_a_repeatable_prompt_does_not_depend_on_what_the_server_remembers(served, sampling, is_restored):
    served.engine.script = f"A private thought.</think>{calls(PEEK)}{END}"
    body = {"messages": HI["messages"], "tools": [TOOL]}
    (call,) = served.ask(Chat.path, body)[1]["choices"][0]["message"]["tool_calls"]
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "A."}]
    served.ask(Chat.path, body | sampling | {"messages": HI["messages"] + turn})
    assert ("A private thought." in served.prompt) == is_restored
