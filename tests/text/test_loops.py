"""A reply that loops ends early, and one that is honestly repetitive does not."""

from random import Random

import pytest

from ds4mlx.text.loops import LoopDetector
from ds4mlx.text.prompt import encode_prompt
from tests.text.scripted import END, TOOLS, calls, invoke, parameter, parse, sampled

EQUAL_ROWS = "0,0,0,0\n" * 400


def parsed(tokenizer, text, prompt="Hi"):
    options = {"tools": TOOLS} if isinstance(prompt, str) else {}
    return parse(tokenizer, encode_prompt(tokenizer, prompt, **options), sampled(tokenizer, text + END))[0]


@pytest.mark.parametrize("period", [1, 7, 300, 2048])
def test_a_passage_counts_from_its_fourth_time(period):
    random, detector = Random(period), LoopDetector()
    lengths = [detector.push(token) for token in random.sample(range(10_000), period) * 4]
    assert not any(lengths[:-1]) and lengths[-1] == 4 * period
    assert detector.push(10_000) == 0


@pytest.mark.parametrize(
    "text",
    [
        "Wait, let me check that again. " * 200,
        "</think>" + "I am sorry. " * 600,
        "</think>" + calls(*[invoke("read", parameter("path", "shed"))] * 400),
    ],
    ids=["reasoning", "answer", "calls"],
)
def test_a_loop_ends_as_length_and_runs_no_call(tokenizer, text):
    parser = parsed(tokenizer, text)
    assert parser.stopped and (parser.finish_reason, parser.finish_detail, parser.tool_calls) == ("length", "loop", [])


@pytest.mark.parametrize(
    "answer",
    [
        "".join(f"{row},0,0,0,none\n" for row in range(700)),
        f"```csv\n{EQUAL_ROWS}```",
        calls(invoke("run", parameter("content", EQUAL_ROWS))),
    ],
    ids=["numbered rows", "a code block", "a file"],
)
def test_repetitive_data_is_no_loop(tokenizer, answer):
    parser = parsed(tokenizer, "</think>" + answer)
    assert parser.finish_reason in ("stop", "tool_calls") and parser.finish_detail is None


def test_token_ids_are_continued_whatever_comes(tokenizer):
    assert parsed(tokenizer, "Again. " * 1000, prompt=[5]).finish_reason == "stop"
