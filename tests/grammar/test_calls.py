"""What the sampler lets a model write when it has tools."""

import json
import random

import pytest

from ds4mlx.errors import InputError
from tests.grammar.writing import ask, can_write, grammar_for, tool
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


@pytest.mark.parametrize("properties", [{}, {"path": STRING}])
@pytest.mark.parametrize(
    ("keywords", "strict", "possible"),
    [
        ({}, False, True),
        ({"additionalProperties": STRING}, False, True),
        ({"additionalProperties": False, "patternProperties": {"^o": STRING}}, False, True),
        ({"anyOf": [{"properties": {"other": STRING}}]}, False, True),
        ({"additionalProperties": INTEGER}, False, False),
        ({"additionalProperties": False}, False, False),
        ({"additionalProperties": True}, True, True),
        ({}, True, False),
    ],
)
def test_a_tool_that_is_not_strict_takes_every_key_that_its_schema_allows(
    tokenizer, properties, keywords, strict, possible
):
    prompt = ask(tokenizer, tools=[tool("f", properties, strict=strict, **keywords)])
    assert can_write(tokenizer, prompt, calls(invoke("f", parameter("other", "a"))) + END) == possible
    nested = {"type": "object", "properties": properties, **keywords}
    prompt = ask(tokenizer, tools=[tool("f", {"headers": nested}, strict=strict)])
    call = calls(invoke("f", parameter("headers", '{"other": "a"}', "false"))) + END
    if properties or not strict:  # a nested object that lists no key is a mapping, even in a strict tool
        assert can_write(tokenizer, prompt, call) == possible


DRINK = {"$ref": "#/$defs/drink"}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        STRING | {"oneOf": [{"const": "tea", "title": "Tea"}, {"const": "milk", "title": "Milk"}]},
        {"allOf": [DRINK], "description": "What to pour."},
        STRING | DRINK,
        {"anyOf": [{"anyOf": [DRINK, INTEGER]}, {"type": "null"}]},
        DRINK | {"nullable": True},
    ],
)
def test_a_string_by_way_of_a_union_or_a_reference_is_written_unquoted(tokenizer, schema, strict):
    definitions = {"$defs": {"drink": STRING | {"enum": ["tea", "milk"]}}}
    prompt = ask(tokenizer, tools=[tool("pour", {"drink": schema}, strict=strict, **definitions)])
    assert only_call(tokenizer, prompt, calls(invoke("pour", parameter("drink", "tea"))) + END) == {"drink": "tea"}
    assert not can_write(tokenizer, prompt, calls(invoke("pour", parameter("drink", "gin"))))


@pytest.mark.parametrize(
    ("keywords", "good", "bad"),
    [
        ({"pattern": "^[a-z]+$"}, "tea", "tea1"),
        ({"pattern": "e/a"}, 'a "te/a"\npot', "tea"),
        ({"pattern": "^[^0-9]"}, "t3", "3t"),
        ({"pattern": "a$|b"}, "tea", "team"),
        ({"pattern": "^t", "maxLength": 3}, "tea", "teas"),
        ({"format": "date"}, "2024-02-29", "2024-04-31"),
        ({"format": "time"}, "23:59:00.5+01:00", "24:00:00Z"),
        ({"format": "date-time"}, "2024-12-31T08:00:00Z", "2024-12-31"),
        ({"format": "duration"}, "P1DT2H30M", "PT"),
        ({"format": "email"}, "a.b+c@d.example", "a..b@d.example"),
        ({"format": "hostname"}, "a-b.example", "-a.example"),
        ({"format": "ipv4"}, "192.0.2.255", "192.0.2.256"),
        ({"format": "ipv6"}, "2001:db8::1", "1::2::3"),
        ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ({"format": "uri"}, "https://a.example:80/b%20c?d=e#f", "https://a.example/b c"),
    ],
)
def test_a_strict_tools_patterns_and_formats_hold_for_unquoted_strings(tokenizer, keywords, good, bad):
    prompt = ask(tokenizer, tools=[tool("f", {"v": STRING | keywords}, strict=True)])
    assert only_call(tokenizer, prompt, calls(invoke("f", parameter("v", good))) + END) == {"v": good}
    assert not can_write(tokenizer, prompt, calls(invoke("f", parameter("v", bad))))


PATCH_GRAMMAR = r"""
start: "*** Begin Patch" LF hunk+ "*** End Patch" LF?
hunk: "*** Add File: " name LF ("+" /(.*)/ LF)+
name: /(.+)/
%import common.LF
"""
PATCH = "*** Begin Patch\n*** Add File: a.html\n+<b>a</b>\n+\n*** End Patch"


@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("regex", "SELECT .*", "SELECT a </ b", "DROP TABLE a"),
        ("lark", 'start: "SELECT " /.*/', "SELECT a", "DROP TABLE a"),
        ("lark", PATCH_GRAMMAR, PATCH, PATCH.replace("+<", "<")),
        ("lark", PATCH_GRAMMAR, PATCH + "\n", "*** Begin Patch\n"),
    ],
)
def test_a_custom_tools_input_fits_its_grammar(tokenizer, syntax, definition, good, bad):
    declared = {
        "type": "custom",
        "name": "f",
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }
    prompt = ask(tokenizer, tools=[declared, *TOOLS])
    assert only_call(tokenizer, prompt, calls(invoke("f", parameter("input", good))) + END) == {"input": good}
    assert not can_write(tokenizer, prompt, calls(invoke("f", parameter("input", bad))))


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
def test_a_schema_that_cannot_be_enforced_is_loosened_unless_it_is_strict(tokenizer, odd):
    prompt = ask(tokenizer, tools=[tool("f", {"x": odd})])
    assert only_call(tokenizer, prompt, calls(invoke("f", parameter("x", "[1]", "false"))) + END) == {"x": [1]}
    with pytest.raises(InputError, match="'x' of the tool 'f' cannot be enforced"):
        grammar_for(tokenizer, ask(tokenizer, tools=[tool("f", {"x": odd}, strict=True)]))


@pytest.mark.slow
def test_thousands_of_tools_are_loosened_and_not_refused(tokenizer, caplog):
    many = [tool(f"f{n}", {f"p{n}_{k}": INTEGER for k in range(8)}) for n in range(2500)]
    assert can_write(tokenizer, ask(tokenizer, tools=many), calls(invoke("f7", PATH)) + END)
    assert "too large" in caplog.text
