"""A schema past a stated limit is refused. It never overflows llguidance's stack, or keeps it busy for long."""

from types import SimpleNamespace

import pytest

from ds4mlx.errors import InputError
from ds4mlx.grammar import lark, schemas
from ds4mlx.grammar.schemas import MAX_PATTERN_PROPERTIES, MAX_REFERENCE_DEPTH, MAX_SUBSCHEMAS
from tests.grammar.writing import ask, ask_for, can_write, grammar_for, tool
from tests.text.scripted import END, calls, invoke, parameter

INTEGER = {"type": "integer"}


def to(number):
    return {"$ref": f"#/$defs/{number}"}


def chain(links, last=INTEGER):
    """Arrays within arrays. Each link is two levels: the array, and the reference in it."""
    definitions = {str(n): {"type": "array", "items": to(n + 1)} for n in range(links)}
    return to(0) | {"$defs": definitions | {str(links): last}}


def test_the_longest_chain_of_references_that_is_allowed_compiles(tokenizer):
    prompt = ask_for(tokenizer, schema=chain(MAX_REFERENCE_DEPTH // 2 - 1), strict=True)
    assert can_write(tokenizer, prompt, "[[]]" + END) and not can_write(tokenizer, prompt, "[1")


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (chain(1200), "levels deep"),
        (chain(1200, last=to(0)), "levels deep"),
        (chain(1200) | {"prefixItems": [to(n) for n in range(1200, 0, -1)]}, "levels deep"),
        ({"prefixItems": [True] * MAX_SUBSCHEMAS}, "subschemas"),
        ({"patternProperties": {f"^{n}$": {} for n in range(MAX_PATTERN_PROPERTIES + 1)}}, "patternProperties"),
    ],
    ids=["a chain", "a ring", "a chain with short cuts", "subschemas", "patterns"],
)
def test_a_schema_past_a_limit_is_refused(tokenizer, schema, limit, strict):
    with pytest.raises(InputError, match=limit):
        grammar_for(tokenizer, ask_for(tokenizer, schema=schema, strict=strict))


def test_an_argument_past_a_limit_takes_any_value_unless_its_tool_is_strict(tokenizer):
    parameters = {"properties": {"v": to(0)}, "$defs": chain(1200)["$defs"]}
    call = calls(invoke("f", parameter("v", "1", "false"))) + END
    assert can_write(tokenizer, ask(tokenizer, tools=[tool("f", **parameters)]), call)
    with pytest.raises(InputError, match="levels deep"):
        grammar_for(tokenizer, ask(tokenizer, tools=[tool("f", strict=True, **parameters)]))


def test_llguidance_is_given_no_intersection_for_a_tool_that_is_not_strict(tokenizer, monkeypatch):
    bodies = []
    monkeypatch.setattr(lark, "checked", lambda body: bodies.append(body) or body)
    levels = {str(n): {"allOf": [to(n + 1), {"type": "object", "properties": {f"p{n}": INTEGER}}]} for n in range(160)}
    declared = tool("f", {"far": to(0), "near": to(158)}, **{"$defs": levels | {"160": {}}})
    prompt = ask(tokenizer, tools=[declared])
    assert can_write(tokenizer, prompt, calls(invoke("f", parameter("near", '{"p159": 1, "p158": 2}', "false"))) + END)
    assert not can_write(tokenizer, prompt, calls(invoke("f", parameter("near", '{"p159": "1"}', "false"))))
    assert bodies and not any("allOf" in body for body in bodies)


def test_branches_that_inherit_from_their_union_are_merged_once(tokenizer):
    def kind(name, field):
        return {"allOf": [to("pet"), {"properties": {"kind": {"const": name}, field: INTEGER}}]}

    pet = {"type": "object", "properties": {"age": INTEGER}, "oneOf": [to("cat"), to("dog")]}
    definitions = {"$defs": {"pet": pet, "cat": kind("cat", "lives"), "dog": kind("dog", "tricks")}}
    answer = ask_for(tokenizer, schema=to("pet") | definitions)
    call = ask(tokenizer, tools=[tool("f", {"v": to("pet")}, **definitions)])
    for value, fits in ('{"age": 1, "kind": "cat", "lives": 9}', True), ('{"age": 1, "kind": "cow"}', False):
        assert can_write(tokenizer, answer, value + END) == fits
        assert can_write(tokenizer, call, calls(invoke("f", parameter("v", value, "false"))) + END) == fits


def test_a_requests_grammar_has_a_time_limit(tokenizer, monkeypatch):
    monkeypatch.setattr(lark, "MAX_SECONDS", -1)
    for prompt in ask(tokenizer, tools=[tool("f", {"v": INTEGER})]), ask_for(tokenizer, schema=INTEGER):
        with pytest.raises(InputError, match="to compile"):
            grammar_for(tokenizer, prompt)


def test_the_time_limit_holds_within_one_schema(tokenizer, monkeypatch):
    tried = []
    monkeypatch.setattr(schemas, "check_pattern", tried.append)
    monkeypatch.setattr(lark, "time", SimpleNamespace(thread_time=lambda: len(tried)))  # a second for each
    with pytest.raises(InputError, match="to compile"):
        grammar_for(tokenizer, ask_for(tokenizer, schema={"prefixItems": [{"pattern": "a"}] * 100}))
    assert len(tried) == lark.MAX_SECONDS + 1


@pytest.mark.slow
def test_a_schema_with_more_symbols_than_llguidance_takes_keeps_its_outer_levels(tokenizer):
    groups = {f"g{n}": {"type": "object", "properties": {f"k{n}_{k}": INTEGER for k in range(100)}} for n in range(200)}
    prompt = ask_for(tokenizer, schema={"type": "object", "properties": groups, "required": ["g0"]})
    assert can_write(tokenizer, prompt, '{"g0": {"k0_0": 1}}' + END)
    assert not can_write(tokenizer, prompt, '{"g0": {"k0_0": true')
