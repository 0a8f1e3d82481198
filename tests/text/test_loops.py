"""A passage that repeats is noticed, and data that is honestly repetitive is not."""

import json
from random import Random

import pytest

from ds4mlx.text.loops import CHECK_INTERVAL, LOOP_TOKENS, MAX_PERIOD, LoopDetector
from tests.support.scripted import encode_prompt
from tests.text.scripted import parse


def noticed_after(tokenizer, ids):
    detector = LoopDetector(tokenizer)
    return next((count for count, token in enumerate(ids, 1) if detector.push(token)), None)


def words(tokenizer, count, seed):
    tokens = [token for token in range(tokenizer.size) if tokenizer.token_bytes(token).isalpha()]
    return Random(seed).choices(tokens, k=count)


@pytest.mark.parametrize("period", [1, 7, 300, 2996, 5352, MAX_PERIOD])
def test_a_passage_is_noticed_by_its_third_time_or_at_the_limit(tokenizer, period):
    ids = words(tokenizer, 777, seed=0) + words(tokenizer, period, seed=period) * (33_000 // period)
    due = 777 + max(3 * period, LOOP_TOKENS["prose"])
    assert due - 2 <= noticed_after(tokenizer, ids) < due + CHECK_INTERVAL


def test_a_passage_that_is_itself_made_of_repetitions_is_noticed(tokenizer):
    first, second = words(tokenizer, 400, seed=1), words(tokenizer, 300, seed=2)
    passage = first + first + second + first + second + tokenizer.encode("0," * 500)
    assert noticed_after(tokenizer, passage * 4) < 3 * len(passage) + CHECK_INTERVAL


@pytest.mark.parametrize(
    "sentence", ["Wait. ", "Wait, let me check that again. ", "等等\uff0c再想想。", 'It is "no". ']
)
def test_repeated_prose_is_a_loop(tokenizer, sentence):
    assert noticed_after(tokenizer, tokenizer.encode(sentence * 3000)) <= LOOP_TOKENS["prose"] + CHECK_INTERVAL


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([[0] * 64] * 64),
        json.dumps([[None] * 40] * 40),
        json.dumps([["grass"] * 40] * 40),
        str([[{"x": 0, "wall": False}] * 19] * 19),
        (". " * 64 + "\n") * 64,
        "".join(f"{row},0,0,0,unknown\n" for row in range(700)),
        "```csv\n" + "0,0,unknown\n" * 500 + "```",
    ],
    ids=["zeros", "nulls", "strings", "records", "dots", "numbered rows", "a code block"],
)
def test_repetitive_data_that_ends_is_no_loop(tokenizer, text):
    assert noticed_after(tokenizer, tokenizer.encode(f"The map is\n{text}\nNow the move.")) is None


@pytest.mark.parametrize(("opening", "row", "kind"), [("", "0, ", "data"), ("```\n", "print(x)\n", "code")])
def test_data_and_code_that_never_end_are_loops(tokenizer, opening, row, kind):
    ids = tokenizer.encode(opening) + tokenizer.encode(row) * 34_000
    assert 0 <= noticed_after(tokenizer, ids) - LOOP_TOKENS[kind] <= CHECK_INTERVAL


def test_a_loop_does_not_end_a_reply_before_min_tokens(tokenizer):
    prompt = encode_prompt(tokenizer, "Hi", think=False)
    word = words(tokenizer, 1, seed=0)
    parser, _ = parse(tokenizer, prompt, word * 4000, min_tokens=3000)
    assert parser.finish_detail == "loop" and parser.text.startswith(tokenizer.decode(word * 3000))
