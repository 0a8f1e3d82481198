"""Schemas as pydantic, zod and MCP servers write them, at the sizes that they reach."""

import enum
import json

import pydantic
import pytest

from ds4mlx.grammar import lark
from tests.grammar.writing import ask, can_write, grammar_for, tool
from tests.text.scripted import END, calls, invoke, parameter

STRING = {"type": "string"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
BY_SIZE = pydantic.TypeAdapter(dict[enum.StrEnum("Size", ["small", "large"]), int]).json_schema()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"format": "email", "pattern": ZOD_EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a@c.d"]),
        ({"anyOf": [{"anyOf": [{"not": {}}, {"type": "boolean"}]}, {"type": "null"}]}, [True, None], [2]),
        ({"type": "integer", "nullable": True}, [2, None], [True]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 2**62], [2**63, -(2**63) - 1]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [0, 2**62], [-1, 2**64]),
        (BY_SIZE, [{}, {"small": 1, "large": 2}], [{"medium": 1}, {"small": "1"}]),
    ],
)
def test_a_generators_idioms_are_enforced(tokenizer, schema, good, bad):
    declared = tool("f", {"v": schema}, strict=True, **{"$defs": schema.get("$defs", {}), "propertyOrdering": ["v"]})
    for value in *good, *bad:
        text = json.dumps(value)
        assert can_write(tokenizer, ask(tokenizer, schema=schema), text + END) == (value in good)
        call = calls(invoke("f", parameter("v", text, "false"))) + END
        assert can_write(tokenizer, ask(tokenizer, tools=[declared]), call) == (value in good)


@pytest.fixture
def compiled(monkeypatch):
    """The rules that llguidance is given to check."""
    bodies = []
    checked = lark.checked
    monkeypatch.setattr(lark, "checked", lambda body: bodies.append(body) or checked(body))
    return bodies


def test_a_wide_nested_object_is_left_open(tokenizer, compiled):
    wide = {"type": "object", "properties": {f"key{n}": STRING for n in range(100)}, "additionalProperties": False}
    prompt = ask(tokenizer, tools=[tool("f", {"v": wide})])
    assert can_write(tokenizer, prompt, calls(invoke("f", parameter("v", '{"key9": "", "key1": ""}', "false"))) + END)
    assert not can_write(tokenizer, prompt, calls(invoke("f", parameter("v", "3", "false"))))
    assert max(map(len, compiled)) < 500


def test_a_parameters_grammar_does_not_grow_with_the_definitions(tokenizer, compiled):
    for count in 200, 400:
        links = [{"next": {"$ref": f"#/$defs/{(n + 1) % count}"}, "name": STRING} for n in range(count)]
        definitions = {str(n): {"type": "object", "properties": link} for n, link in enumerate(links)}
        grammar_for(tokenizer, ask(tokenizer, tools=[tool("f", {"v": links[0]["next"]}, **{"$defs": definitions})]))
    assert len({body for body in compiled if "$defs" in body}) == 1


def test_unions_that_refer_to_each_other_are_walked_once(tokenizer):
    unions = {str(n): {"anyOf": [{"const": f"v{n}"}, *[{"$ref": f"#/$defs/{n + 1}"}] * 2]} for n in range(6)}
    declared = tool("f", {"v": {"$ref": "#/$defs/0"}}, **{"$defs": unions | {"6": {"const": "last"}}})
    prompt = ask(tokenizer, tools=[declared])
    assert can_write(tokenizer, prompt, calls(invoke("f", parameter("v", "last"))) + END)
    assert not can_write(tokenizer, prompt, calls(invoke("f", parameter("v", "other"))))
