"""What the sampler lets a model write when its answer has a format."""

import json
import logging

import pytest

from ds4mlx.errors import InputError
from tests.grammar.writing import ask, ask_for, babble, can_write, grammar_for
from tests.support.scripted import encode_prompt
from tests.text.scripted import END, parse

POINT = {"type": "object", "properties": {"x": {"type": "boolean"}, "tags": {"type": "array"}}, "required": ["x"]}


@pytest.mark.parametrize("style", [{"separators": (",", ":")}, {}, {"indent": 2}, {"indent": 8}, {"indent": "\t"}])
@pytest.mark.parametrize("escaped", [False, True])
def test_json_may_be_laid_out_and_escaped_in_the_usual_ways(tokenizer, style, escaped):
    text = json.dumps({"x": True, "tags": ["中🙂/\n", {"a": [-1.5e-9]}, []]}, ensure_ascii=escaped, **style)
    assert can_write(tokenizer, ask(tokenizer, schema=POINT), text + END)


def test_a_model_that_loves_blanks_still_ends(tokenizer):
    blanks = {token: 100 for token in range(tokenizer.size) if tokenizer.token_bytes(token).isspace()}
    prompt = ask(tokenizer, schema=POINT | {"properties": {"x": {"type": "boolean"}}})
    parser, _ = parse(tokenizer, prompt, babble(tokenizer, prompt, 0, bias=blanks, limit=400))
    assert parser.finish_reason == "stop" and json.loads(parser.text).keys() == {"x"}


@pytest.mark.parametrize("text", ["```json", "Sure", END, '{"x": 1', '{"x": true' + END, '{"x": true} and', "{}"])
def test_nothing_but_the_value_can_be_written(tokenizer, text):
    assert not can_write(tokenizer, ask(tokenizer, schema=POINT), text)


def test_an_object_has_other_keys_only_if_its_schema_leaves_room_for_them(tokenizer):
    text = '{"x": true, "y": 1}' + END
    assert not can_write(tokenizer, ask(tokenizer, schema=POINT), text)
    for schema in (
        POINT | {"additionalProperties": True},
        POINT | {"required": ["x", "y"]},
        {"allOf": [POINT, {"properties": {"y": {"type": "integer"}}, "required": ["y"]}]},
    ):
        assert can_write(tokenizer, ask(tokenizer, schema=schema), text)


def test_json_mode_takes_any_object(tokenizer):
    assert can_write(tokenizer, ask_for(tokenizer), '{"b": [], "a": null}' + END)
    assert not can_write(tokenizer, ask_for(tokenizer), "[")


def test_a_regular_expression(tokenizer):
    prompt = ask_for(tokenizer, regex=r"\d{2}/(ja|né)")
    assert can_write(tokenizer, prompt, "12/né" + END) and not can_write(tokenizer, prompt, "12/" + END)


def test_nested_repetitions_are_enforced_unless_they_would_fail_in_mid_reply(tokenizer):
    text = "Twenty lines. " * 7
    assert can_write(tokenizer, ask_for(tokenizer, regex=r"(.{1,80}\n?){1,20}"), text + END)
    assert not can_write(tokenizer, ask_for(tokenizer, regex=r"(.{1,80}\n){1,20}"), text)
    with pytest.raises(InputError, match="too many ways"):
        grammar_for(tokenizer, ask_for(tokenizer, regex=r"(.{1,80}\n?){1,20}", strict=True))


@pytest.mark.parametrize(
    "grammar", ['root ::= "(" item ("," item)* ")"\nitem ::= [a-z]+', 'start: "(" ITEM ("," ITEM)* ")"\nITEM: /[a-z]+/']
)
def test_a_grammar_in_gbnf_or_lark(tokenizer, grammar):
    prompt = ask_for(tokenizer, grammar=grammar)
    assert can_write(tokenizer, prompt, "(ab,c)" + END) and not can_write(tokenizer, prompt, "(ab,)")


@pytest.mark.parametrize("grammar", ["root ::= (", "start: absent", "start: %json {}", "a: b\n" * 1001 + "start: a"])
def test_a_grammar_that_cannot_be_used_is_refused(tokenizer, grammar):
    with pytest.raises(InputError, match="grammar cannot be enforced"):
        grammar_for(tokenizer, ask_for(tokenizer, grammar=grammar))


@pytest.mark.parametrize(
    ("hard", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True, "maxItems": 2}, [1, 2], [1, 2, 3]),
        ({"type": "array", "contains": {"const": 1}}, [1], 1),
        ({"type": "string", "pattern": "(?=a)", "maxLength": 2}, "ab", "abc"),
        ({"type": "string", "pattern": r"^(.{1,80}\n?){1,20}$", "maxLength": 99}, "Twenty lines. " * 7, "x" * 100),
        ({"type": "string", "not": {"const": "a"}}, "b", 1),
        ({"oneOf": [{"type": "number", "minimum": 0}, {"type": "integer"}]}, -1, -0.5),
        ({"type": "object", "patternProperties": {"a": {}, "b": {}}, "additionalProperties": False}, {"ab": 1}, []),
        ({"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2}, {"a": 1, "c": 2}, []),
        ({"properties": {"a": {}}, "if": {}, "then": {"required": ["b"]}, "type": "object"}, {"a": 1, "b": 2}, []),
        ({"type": "object", "properties": {"a": "string"}, "required": True}, {"a": "b"}, []),
        ({"type": "integer", "$ref": "https://schemas.example/other.json"}, 1, "1"),
        ({"$ref": "#", "required": ["v"]}, None, {"size": "huge"}),
    ],
)
def test_only_the_keyword_that_cannot_be_enforced_is_loosened(tokenizer, hard, good, bad):
    properties = {"size": {"enum": ["small", "large"]}, "n": {"type": "integer", "maximum": 3}, "v": hard}
    schema = {"type": "object", "properties": properties, "required": ["size"]}
    prompt = ask_for(tokenizer, schema=schema)
    value = {"size": "small"} if good is None else {"size": "small", "v": good}
    assert can_write(tokenizer, prompt, json.dumps(value) + END)
    for misfit in 42, {}, {"size": "huge"}, {"size": "small", "n": 4}, {"size": "small", "v": bad}:
        assert not can_write(tokenizer, prompt, json.dumps(misfit) + END)
    with pytest.raises(InputError, match="cannot be enforced"):
        grammar_for(tokenizer, ask_for(tokenizer, schema=schema, strict=True))


@pytest.mark.parametrize(
    ("reference", "name"),
    [("#n", {"$anchor": "n"}), ("n.json", {"$id": "n.json"}), ("https://a.example/all.json#/$defs/n", {})],
)
def test_a_reference_by_name_is_followed(tokenizer, reference, name):
    definitions = {"n": {"type": "integer"} | name}
    schema = {"$id": "https://a.example/all.json", "items": {"$ref": reference}, "$defs": definitions}
    prompt = ask_for(tokenizer, schema=schema, strict=True)
    assert can_write(tokenizer, prompt, "[1]" + END) and not can_write(tokenizer, prompt, "[true")


def test_a_reference_to_another_file_is_logged_or_if_it_is_the_whole_schema_refused(tokenizer, caplog):
    with caplog.at_level(logging.WARNING, "ds4mlx"):
        grammar_for(tokenizer, ask_for(tokenizer, schema={"items": {"$ref": "part.json"}}))
    assert "any value at 'part.json'" in caplog.text
    with pytest.raises(InputError, match=r"constrains nothing.*whole\.json"):
        grammar_for(tokenizer, ask_for(tokenizer, schema={"$ref": "whole.json"}))


def test_a_schema_that_lists_keys_asks_for_an_object(tokenizer):
    assert not can_write(tokenizer, ask_for(tokenizer, schema={"properties": POINT["properties"]}), "4")


@pytest.mark.parametrize(("begun", "rest"), [('{"x":', " true}"), ("```json\n", '{"x": true}')])
def test_an_answer_that_the_caller_began_is_continued(tokenizer, begun, rest):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun, "prefix": True}]
    assert can_write(tokenizer, encode_prompt(tokenizer, messages, schema=POINT), rest + END)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "pattern": "(?=a)b"}, "in a pattern, look-around"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf may overlap"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": r"^(\w{1,20}\s?){1,150}$"}, "too many ways"),
        ({"$ref": "other.json"}, "other.json"),
    ],
)
def test_a_strict_refusal_names_its_cause(tokenizer, schema, cause):
    with pytest.raises(InputError, match=cause):
        grammar_for(tokenizer, ask_for(tokenizer, schema=schema, strict=True))


def test_keywords_that_rule_out_nothing_are_no_obstacle(tokenizer):
    lists = {"type": "array", "uniqueItems": False, "items": {"type": "string", "format": "path"}}
    schema = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": lists}
    assert can_write(tokenizer, ask(tokenizer, schema=schema), '{"a": ["b", "b"]}' + END)
