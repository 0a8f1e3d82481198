"""Whatever a model writes under a schema is valid, for a seeded range of schemas."""

import json
from random import Random

import jsonschema
import pytest

from tests.grammar.writing import ask, babble, tool
from tests.text.scripted import open_tokenizer, parse

WORDS = ["name", "città", "名前", "a b", "x.y", "🙂", "$ref", "type", "a<b", "back\\slash", "arguments"]


def random_schema(random, depth=0):
    low = random.randint(-50, 50)
    leaves = [
        {"type": "integer", "minimum": low, "maximum": low + random.randint(0, 999)},
        {"type": "number", "exclusiveMinimum": low / 4, "maximum": low / 4 + 2.5},
        {"type": "integer", "multipleOf": 3, "minimum": 1, "maximum": 99},
        {"type": "string", "minLength": random.randint(0, 3), "maxLength": random.randint(3, 6)},
        {"type": "string", "pattern": "^[a-cé]{2}-\\d$"},
        {"type": "string", "format": "date"},
        {"type": "string", "description": "Anything."},
        {"type": ["string", "null"], "maxLength": 4},
        {"type": "boolean"},
        {"enum": random.sample([*WORDS, "", 'a "b"\n', "</", "\x7f", 3, None], 3)},
        {"const": random.choice(WORDS)},
        {"$ref": "#/$defs/node"},
        {"$ref": "#/$defs/été"},
    ]
    match random.randrange(6) if depth < 2 else None:
        case 0:
            return random_object(random, depth + 1)
        case 1:
            return {"type": "array", "items": random_schema(random, depth + 1), "minItems": 1, "maxItems": 3}
        case 2:
            return {"anyOf": [random_schema(random, depth + 1) for _ in range(2)]}
    return random.choice(leaves)


def random_object(random, depth=0):
    names = random.sample(WORDS, random.randint(1, 4))
    properties = {name: random_schema(random, depth) for name in names}
    return {"type": "object", "properties": properties, "required": random.sample(names, (len(names) + 1) // 2)}


def random_document(seed):
    link = {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}
    node = {"type": "object", "properties": {"next": link}, "required": ["next"], "additionalProperties": False}
    return random_object(Random(seed)) | {"$defs": {"node": node, "été": {"type": "string", "enum": ["夏", "été"]}}}


def reply_to(tokenizer, prompt, seed):
    parser, _ = parse(tokenizer, prompt, babble(tokenizer, prompt, seed, think_budget=seed % 5))
    return parser


def check(tokenizer, seed):
    schema = random_document(seed)
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    answer = reply_to(tokenizer, ask(tokenizer, schema=schema, think=True), seed)
    assert answer.finish_reason == "stop"
    validator.validate(json.loads(answer.text))
    for strict in True, False:
        declared = tool("f", strict=strict, additionalProperties=False, **schema)
        options = {"tool_choice": "required", "parallel_tool_calls": False, "think": bool(seed % 2)}
        reply = reply_to(tokenizer, ask(tokenizer, tools=[declared, tool("g", {}, strict=True)], **options), seed)
        assert reply.finish_reason == "tool_calls"
        (call,) = reply.tool_calls
        arguments = json.loads(call.arguments)
        if call.name == "g":
            assert arguments == {}
        elif strict:
            validator.validate(arguments)


@pytest.mark.parametrize("seed", range(3))
def test_random_logits_give_valid_answers_and_calls(tokenizer, seed):
    check(tokenizer, seed)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["v41_tiny", "v4_tiny"])
def test_on_many_more_schemas(request, model):
    tokenizer = open_tokenizer(request.getfixturevalue(model))
    for seed in range(3, 43):
        check(tokenizer, seed)
