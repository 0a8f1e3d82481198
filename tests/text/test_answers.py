"""A user's schema is unwrapped or refused, and a finished answer is checked against all of it."""

import json
import urllib.request

import pydantic
import pytest

from ds4mlx.errors import InputError
from ds4mlx.text import validation
from ds4mlx.text.answers import AnswerFormat, InvalidAnswer, schema_format
from ds4mlx.text.tools import read_tools

CITY = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
NAMED = {"name": "city", "strict": True, "schema": CITY}


@pytest.mark.parametrize(
    "given",
    [
        CITY,
        NAMED,
        {"type": "json_schema", "json_schema": NAMED},
        {"type": "json_schema", **NAMED},
        {"format": {"type": "json_schema", "schema": CITY}},
        {"response_format": {"type": "json_schema", "json_schema": NAMED}},
        {"type": "function", "function": {"name": "city", "parameters": CITY}},
        {"name": "city", "input_schema": CITY},
    ],
)
def test_a_schema_is_taken_out_of_its_wrapper(given):
    assert schema_format(given).schema == CITY


@pytest.mark.parametrize(
    "given", [{"name": {"type": "string"}}, {"name": "Tokyo"}, {"description": "A city."}, {"$defs": {"city": CITY}}]
)
def test_a_schema_that_constrains_nothing_is_refused(given):
    with pytest.raises(InputError, match=f"constrains nothing: .?{next(iter(given)).lstrip('$')}"):
        schema_format(given)
    assert schema_format({}).parse("7") == 7


def test_a_schema_is_refused_rather_than_cut_at_the_depth_limit():
    schema = {"const": "only this"}
    for _ in range(49):
        schema = {"anyOf": [schema]}
    assert schema_format(schema).schema == schema
    with pytest.raises(InputError, match="more than 100 levels"):
        schema_format({"anyOf": [schema]})
    with pytest.raises(InputError, match="tool 'f' is nested more than 100 levels"):
        read_tools([{"name": "f", "parameters": {"properties": {"v": schema}}}])


def test_a_class_with_a_set_gives_an_instance():
    class Post(pydantic.BaseModel):
        tags: set[str]

    assert schema_format(Post).parse('{"tags": ["a", "b", "a"]}') == Post(tags={"a", "b"})


@pytest.mark.parametrize(
    ("schema", "good", "bad", "complaint"),
    [
        ({"properties": {"a": {"uniqueItems": True}}}, {"a": [1, 2]}, {"a": [1, 1]}, r"\$\.a fails uniqueItems"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 0.5, 1, "oneOf"),
        ({"pattern": r"^(?!a)\p{Lu}"}, "É", "é", "pattern"),
        ({"multipleOf": 0.1}, 0.3, 0.35, "multipleOf"),
        ({"type": "integer", "nullable": True}, None, "", "type"),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "dependencies"),
        ({"patternProperties": {"^a": {"const": 1}}}, {"b": 2}, {"a": 2}, r"\$\.a fails const"),
        ({"patternProperties": {"^a": {}}, "additionalProperties": False}, {"a": 1}, {"b": 1}, "'b' is not allowed"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "not": {"const": 1}}, 2, 1, "not"),
        ({"required": True, "type": "object"}, {}, [], "type"),
        (
            {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True},
            *(2, 1, "minimum"),
        ),
    ],
)
def test_the_finished_answer_is_checked_against_the_whole_schema(schema, good, bad, complaint):
    answer = schema_format(schema)
    assert answer.parse(json.dumps(good)) == good
    with pytest.raises(InvalidAnswer, match=complaint):
        answer.parse(json.dumps(bad))


def test_no_reference_is_fetched(monkeypatch, tmp_path):
    opened = []
    monkeypatch.setattr(urllib.request, "urlopen", opened.append)
    (other := tmp_path / "other.json").write_text("false")
    answer = schema_format({"items": {"$ref": other.as_uri(), "type": "integer"}})
    assert answer.parse("[1]") == [1] and not opened
    with pytest.raises(InvalidAnswer):
        answer.parse("[true]")


def test_a_check_that_would_take_exponential_time_is_given_up(monkeypatch):
    monkeypatch.setattr(validation, "MAX_SECONDS", 0.05)
    unions = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {}}
    for schema in {"$ref": "#/$defs/0", "$defs": unions}, {"pattern": "^(a|aa)+$"}:
        with pytest.raises(InvalidAnswer, match="cannot be checked"):
            schema_format(schema).parse(json.dumps("a" * 80 + "b"))


def test_a_regular_expression_is_checked_too():
    answer = AnswerFormat(regex="(?!no).*")
    assert answer.parse("yes") == "yes"
    with pytest.raises(InvalidAnswer, match="regular expression"):
        answer.parse("no")
