"""What the sampler lets a model write when it has tools."""

import json
import logging
import random

import pytest

from ds4mlx.errors import InputError
from ds4mlx.grammar import reply_grammar
from tests.grammar.writing import ask, can_write, tool
from tests.text.scripted import DSML, END, calls, invoke, open_tokenizer, parameter, parse, respelled, sampled

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
WINDOW = {"type": "object", "properties": {"offset": INTEGER, "limit": INTEGER}, "required": ["offset"]}
TOOLS = [
    tool("read", {"path": STRING, "window": WINDOW, "note": {"type": ["string", "null"]}}, ["path"]),
    tool("clock", {}),
    tool("anything"),
]
PATH = parameter("path", "shed")
READ = invoke("read", PATH)
OPENER = f"\n\n<{DSML} calls>\n"
CLOSER = f"</{DSML} calls>"


def only_call(tokenizer, prompt, text):
    assert can_write(tokenizer, prompt, text)
    (call,) = parse(tokenizer, prompt, sampled(tokenizer, text))[0].tool_calls
    return json.loads(call.arguments)


@pytest.mark.parametrize(
    "text",
    [
        "No call, and 2 <",
        "",
        calls(READ),
        "Let me see." + calls(READ, invoke("clock"), invoke("clock", "\n")),
        calls(invoke("read", parameter("path", '<a href="x">\n\t中文 🙂</a></'))),
        calls(invoke("read", parameter("path", ""), parameter("note", "null", "false"))),
        calls(invoke("read", parameter("note", "text"), PATH)),
        calls(invoke("anything", parameter("a", "b"), parameter("c", '[1, {"d": "\\u4e2d"}]', "false"))),
        calls(invoke("read", parameter("arguments", '{"path": "shed"}', "false"))),
    ],
)
def test_good_replies_can_be_written_in_any_tokens(tokenizer, text):
    ids = sampled(tokenizer, text + END)
    for spelling in ids, respelled(tokenizer, ids, random.Random(0)):
        assert can_write(tokenizer, ask(tokenizer, tools=TOOLS), spelling)


SLIPS = {
    "no opener": f"\n\n{READ}",
    "no closer": OPENER + READ + END,
    "misspelt opener": f"\n\n<{DSML}toolcalls>",
    "an older name for the block": f"\n\n<{DSML} function_calls>",
    "self-closing": f'{OPENER}<{DSML} invoke name="clock"/>',
    "two blocks": calls(READ) + calls(READ),
    "empty block": "Well." + calls(),
    "lone closers": f"</{DSML} parameter>",
    "text after the calls": calls(READ) + "and more",
    "an end inside a value": f'{OPENER}<{DSML} invoke name="read">\n<{DSML} parameter name="path" string="true">a{END}',
    "a word for JSON": calls(invoke("read", parameter("path", "shed", "false"))),
    "a missing parameter": calls(invoke("read")),
    "a repeated parameter": calls(invoke("read", PATH, PATH)),
    "an undeclared parameter": calls(invoke("read", PATH, parameter("file", "a"))),
    "the wrong type": calls(invoke("read", PATH, parameter("window", "3", "false"))),
    "another turn": "Hello.<｜User｜>",
}


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_in_the_markup_cannot_be_written(tokenizer, slip, lenient):
    assert not can_write(tokenizer, ask(tokenizer, tools=TOOLS), SLIPS[slip], lenient=lenient)


def test_keys_may_come_in_any_order_at_any_depth(tokenizer):
    window = parameter("window", '{"limit": 2, "offset": 1}', "false")
    arguments = only_call(tokenizer, ask(tokenizer, tools=TOOLS), calls(invoke("read", window, PATH)) + END)
    assert arguments == {"window": {"limit": 2, "offset": 1}, "path": "shed"}


@pytest.mark.parametrize(
    "room",
    [{"additionalProperties": True}, {"additionalProperties": STRING}, {"anyOf": [{"properties": {"other": STRING}}]}],
)
def test_a_tool_may_leave_room_for_other_parameters(tokenizer, room):
    prompt = ask(tokenizer, tools=[tool("f", {"path": STRING}, **room)])
    text = calls(invoke("f", parameter("other", "a"), PATH)) + END
    assert only_call(tokenizer, prompt, text) == {"other": "a", "path": "shed"}


@pytest.mark.parametrize("strict", [False, True])
def test_a_tool_may_have_many_parameters(tokenizer, strict):
    prompt = ask(tokenizer, tools=[tool("wide", {f"p{n}": STRING for n in range(100)}, ["p99"], strict)])
    text = calls(invoke("wide", parameter("p70", "a"), parameter("p99", "b"))) + END
    assert only_call(tokenizer, prompt, text) == {"p70": "a", "p99": "b"}
    assert not can_write(tokenizer, prompt, calls(invoke("wide", parameter("p70", "a"))))


def test_only_a_strict_tool_has_its_bounds_enforced(tokenizer):
    properties = {"n": {"type": "integer", "maximum": 5}, "s": {"type": "string", "maxLength": 2}}
    for excess in parameter("n", "6", "false"), parameter("s", "abc"):
        for strict in False, True:
            prompt = ask(tokenizer, tools=[tool("f", properties, strict=strict)])
            assert can_write(tokenizer, prompt, calls(invoke("f", excess)) + END) != strict


@pytest.mark.parametrize(
    ("options", "lenient", "possible"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"tools": [tool("clock", {}, strict=True)]}, True, False),
        ({"tool_choice": "required", "think": True}, True, False),
    ],
)
def test_an_undeclared_tool_can_be_called_only_where_it_would_be_delivered(tokenizer, options, lenient, possible):
    prompt = ask(tokenizer, **{"tools": TOOLS} | options)
    thought = "Hm.</think>" * (prompt.starts_in == "reasoning")
    assert can_write(tokenizer, prompt, thought + calls(invoke("clock")) + END, lenient=lenient)
    assert can_write(tokenizer, prompt, thought + calls(invoke("glance", PATH)) + END, lenient=lenient) == possible


def test_a_forced_call_follows_free_reasoning(tokenizer):
    prompt = ask(tokenizer, tools=TOOLS, tool_choice="read", think=True)
    assert only_call(tokenizer, prompt, f"Perhaps {invoke('clock')}</think>{calls(READ)}{END}") == {"path": "shed"}
    for answer in "No.", END, calls(invoke("clock")):
        assert not can_write(tokenizer, prompt, f"Hm.</think>{answer}")


def test_without_reasoning_a_forced_call_is_opened_in_the_prompt(tokenizer):
    prompt = ask(tokenizer, tools=TOOLS, tool_choice="required")
    assert only_call(tokenizer, prompt, READ + CLOSER + END) == {"path": "shed"}
    assert not can_write(tokenizer, prompt, CLOSER)


def test_calls_can_be_limited_to_one_or_none(tokenizer):
    one = ask(tokenizer, tools=TOOLS, parallel_tool_calls=False, think=True)
    assert can_write(tokenizer, one, "</think>" + calls(READ) + END)
    assert not can_write(tokenizer, one, "</think>" + calls(READ, READ))
    assert not can_write(tokenizer, one, calls(READ, READ) + "</think>" + END)
    assert not can_write(tokenizer, ask(tokenizer, tools=TOOLS, tool_choice="none"), calls(READ))


def test_with_a_schema_too_the_model_calls_or_answers(tokenizer):
    prompt = ask(tokenizer, tools=TOOLS, schema=INTEGER)
    assert can_write(tokenizer, prompt, calls(READ) + END) and can_write(tokenizer, prompt, "12" + END)
    assert not can_write(tokenizer, prompt, "Twelve")


def test_v4_has_its_own_markup(v4_tiny):
    tokenizer = open_tokenizer(v4_tiny)
    prompt = ask(tokenizer, tools=TOOLS)
    text = calls(READ).replace(f"{DSML} calls", f"{DSML}tool_calls").replace(f"{DSML} ", DSML)
    assert only_call(tokenizer, prompt, text + END) == {"path": "shed"}
    assert not can_write(tokenizer, prompt, calls(READ))


@pytest.mark.parametrize("odd", [{"$ref": "#/nowhere"}, {"$ref": "other.json"}, {"type": "text"}, {"enum": []}])
def test_a_schema_that_cannot_be_enforced_is_loosened_unless_it_is_strict(tokenizer, caplog, odd):
    name = f"odd{len(str(odd))}"
    with caplog.at_level(logging.WARNING, "ds4mlx"):
        prompt = ask(tokenizer, tools=[tool(name, {"x": odd})])
        assert only_call(tokenizer, prompt, calls(invoke(name, parameter("x", "[1]", "false"))) + END) == {"x": [1]}
    assert f"'x' of the tool '{name}' is not enforced" in caplog.text
    with pytest.raises(InputError, match=f"'x' of the tool '{name}' cannot be enforced"):
        reply_grammar(tokenizer, ask(tokenizer, tools=[tool(name, {"x": odd}, strict=True)]))


@pytest.mark.slow
def test_thousands_of_tools_are_loosened_and_not_refused(tokenizer, caplog):
    many = [tool(f"f{n}", {f"p{n}_{k}": INTEGER for k in range(8)}) for n in range(2500)]
    assert can_write(tokenizer, ask(tokenizer, tools=many), calls(invoke("f7", PATH)) + END)
    assert "too large" in caplog.text
