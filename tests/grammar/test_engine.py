"""The grammar in the real engine, on random weights: the worst model there is."""

import json
import subprocess
import sys
from typing import Literal

import jsonschema
import pydantic
import pytest

import ds4mlx
from ds4mlx.text.loops import CHECK_INTERVAL, LOOP_TOKENS
from tests.grammar.writing import tool

ANSWER = {
    "type": "object",
    "properties": {"città": {"enum": ["北京", "Zürich"]}, "n": {"type": "integer", "minimum": 3, "maximum": 40}},
    "required": ["città", "n"],
}


@pytest.fixture(scope="module")
def engine(small):
    with ds4mlx.load(small) as engine:
        yield engine


@pytest.fixture(scope="module")
def terse(engine):
    """Options that spare a test the steps that random weights would spend on blanks."""
    tokenizer = engine.tokenizer
    blanks = {token: -100 for token in range(tokenizer.size) if tokenizer.token_bytes(token).isspace()}
    return {"logit_bias": blanks, "seed": 0, "max_tokens": 400}


def token(engine, data):
    return next(token for token in range(engine.tokenizer.size) if engine.tokenizer.token_bytes(token) == data)


def draft_from(monkeypatch, engine, prompt_length, tokens):
    """Make the drafter guess these tokens. Random weights' own guesses are hardly ever accepted."""

    def guess(sequence, noise):
        guessed = tokens[len(sequence.tokens) - prompt_length :][:5]
        return guessed, [1.0] * len(guessed)

    monkeypatch.setattr(engine._executor, "draft", guess)


@pytest.mark.slow
def test_a_pydantic_class_gives_an_instance(engine, terse):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int = pydantic.Field(ge=1, le=9)

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

    class Owner(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")
        toys: set[Literal[1, 2]] = pydantic.Field(max_length=1)

    reply = ds4mlx.generate(engine, "Hi", schema=Owner, think_budget=3, **terse)
    assert isinstance(reply.parsed, Owner) and reply.parsed == Owner.model_validate_json(reply.text)
    assert ds4mlx.generate(engine, "Hi", schema=Owner, think=False, max_tokens=3).parsed is None


def test_an_answer_that_a_validator_refuses_keeps_its_text(engine, terse, caplog):
    class Never(pydantic.BaseModel):
        a: Literal[1]

        @pydantic.model_validator(mode="after")
        def refuse(self):
            raise ValueError("never")

    reply = ds4mlx.generate(engine, "Hi", schema=Never, think=False, **terse)
    assert reply.parsed is None and json.loads(reply.text) == {"a": 1} and "never" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["schema", "call"])
def test_drafts_and_company_change_no_id(engine, terse, monkeypatch, kind):
    call = {"tools": [tool("f", ANSWER["properties"], ANSWER["required"], strict=True)], "tool_choice": "f"}
    options = {"schema": ANSWER} if kind == "schema" else call | {"parallel_tool_calls": False}
    options |= terse | {"think_budget": 4, "logprobs": 2}
    plain = ds4mlx.generate(engine, "Hi", draft=False, **options)
    jsonschema.validate(plain.parsed or json.loads(plain.tool_calls[0].arguments), ANSWER)
    batched = ds4mlx.generate_batch(engine, ["Ho", "Hi"], draft=True, **options)
    guesses = [token if place % 7 else token ^ 1 for place, token in enumerate(plain.token_ids)]
    draft_from(monkeypatch, engine, plain.stats.prompt_tokens, guesses)
    drafted = ds4mlx.generate(engine, "Hi", draft=True, **options)
    assert drafted.stats.accepted > len(plain.token_ids) / 2
    for other in drafted, batched[1]:
        assert (other.token_ids, other.logprobs) == (plain.token_ids, plain.logprobs)


@pytest.mark.parametrize("guess", ["eos_id", "think_end_id"])
def test_an_end_token_in_the_thought_closes_it_and_an_answer_follows(engine, monkeypatch, guess):
    tokenizer = engine.tokenizer
    options = {"logit_bias": {tokenizer.eos_id: 100, token(engine, b"a"): 50}, "temperature": 0, "logprobs": 0}
    plain = ds4mlx.generate(engine, "Hi", draft=False, **options)
    assert plain.token_ids == [tokenizer.think_end_id, token(engine, b"a"), tokenizer.eos_id]
    assert (plain.text, plain.finish_reason) == ("a", "stop")
    assert [entry.id for entry in plain.logprobs] == plain.token_ids
    draft_from(monkeypatch, engine, plain.stats.prompt_tokens, [getattr(tokenizer, guess), tokenizer.eos_id])
    assert ds4mlx.generate(engine, "Hi", draft=True, **options) == plain


def test_token_ids_get_no_grammar(engine):
    tokenizer = engine.tokenizer
    reply = ds4mlx.generate(engine, [5, tokenizer.think_id], logit_bias={tokenizer.eos_id: 100})
    assert reply.token_ids == [tokenizer.eos_id]


def test_a_description_in_the_schema_reaches_the_model(engine):
    short, long = (
        ds4mlx.generate(engine, "Hi", schema=ANSWER | {"description": text}, max_tokens=1).stats.prompt_tokens
        for text in ("A city.", "The city in which the writer was born.")
    )
    assert short < long


def test_system_opens_the_conversation(engine):
    session = engine.session()
    session.generate("Hi", system="Be brief.", max_tokens=1)
    assert session.messages[0] == {"role": "system", "content": "Be brief."}
    assert "Be brief." in engine.tokenizer.decode(session.tokens)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"schema": "object"}, "schema must be"),
        ({"schema": int}, "schema must be"),
        ({"schema": {"name": "string"}}, "constrains nothing"),
        ({"think_budget": -1}, "think_budget"),
        ({"logprobs": 21}, "logprobs"),
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {10**6: 1}}, "token 1000000"),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
        ({"logit_bias": {5: float("nan")}}, "logit_bias"),
        ({"logit_bias": [5]}, "logit_bias"),
        ({"system": ["a"]}, "system"),
        ({"tool_choice": "absent"}, "absent"),
    ],
)
def test_a_bad_option_is_refused_by_name(engine, options, complaint):
    with pytest.raises(ds4mlx.InputError, match=complaint):
        ds4mlx.stream_generate(engine, "Hi", **options)


@pytest.mark.slow
def test_a_plain_reply_does_not_load_llguidance():
    script = "import ds4mlx, sys; ds4mlx.generate(ds4mlx.load(), 'Hi', think_budget=1, max_tokens=3); "
    subprocess.run([sys.executable, "-c", script + "sys.exit('llguidance' in sys.modules)"], check=True)


@pytest.mark.slow
def test_a_loop_closes_the_thought_and_ends_the_answer(engine, monkeypatch):
    monkeypatch.setitem(LOOP_TOKENS, "prose", 8)
    reply = ds4mlx.generate(engine, "Hi", logit_bias={token(engine, b"a"): 100}, max_tokens=200)
    assert reply.reasoning == "a" * CHECK_INTERVAL and reply.text.startswith("a")
    assert (reply.finish_reason, reply.finish_detail) == ("length", "loop")


def test_an_answer_is_checked_against_what_could_not_be_enforced(engine, terse):
    ones = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    reply = ds4mlx.generate(engine, "Hi", schema=ones, think=False, **terse)
    assert json.loads(reply.text) == [1, 1] and (reply.parsed, reply.finish_detail) == (None, "invalid_answer")
    assert "uniqueItems" in reply.answer_error
