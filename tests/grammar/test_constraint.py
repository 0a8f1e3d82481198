"""The reasoning's end, and masks for drafts."""

import json
from random import Random

import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.grammar.constraint import Constraint
from tests.grammar.writing import ask, babble, can_write, grammar_for, sampler_for, tool
from tests.text.scripted import END, parse, sampled

BOOLEAN = {"type": "boolean"}


def follow(tokenizer, prompt, script, drafts, **options):
    """The ids of a model that writes `script` while it may, with that many of the script's tokens as drafts."""
    sampler = sampler_for(tokenizer, prompt, seed=0, **options)
    ids = []
    while ids[-1:] != [tokenizer.eos_id]:
        wanted = script[len(ids) :][: drafts + 1]
        chosen = sampler.choose(mx.array(50 * np.eye(tokenizer.size, dtype=np.float32)[wanted]), wanted[:-1]).tolist()
        kept = next((place for place, token in enumerate(wanted[:-1]) if chosen[place] != token), drafts)
        ids += sampler.accept(chosen[: kept + 1])
    return ids


@pytest.mark.parametrize("budget", range(13))
def test_a_budget_cuts_no_character_and_drafts_do_not_move_it(tokenizer, budget):
    prompt = ask(tokenizer, schema=BOOLEAN, think=True)
    script = sampled(tokenizer, "🙂é中" * 20)
    assert len(sampled(tokenizer, "🙂")) > 1
    ids = follow(tokenizer, prompt, script, 0, think_budget=budget)
    assert follow(tokenizer, prompt, script, 5, think_budget=budget) == ids
    parser, _ = parse(tokenizer, prompt, ids)
    assert budget <= parser.reasoning_tokens <= budget + 3 and "\ufffd" not in parser.reasoning
    assert isinstance(json.loads(parser.text), bool)


@pytest.mark.parametrize("options", [{}, {"tools": [tool("f")]}])
def test_a_reply_cannot_end_inside_its_thought_or_be_blank_after_a_cut(tokenizer, options):
    prompt = ask(tokenizer, think=True, **options)
    assert not can_write(tokenizer, prompt, "The shed holds a rake." + END)
    assert not can_write(tokenizer, prompt, "</think>\n\n" + END, think_budget=0)
    assert can_write(tokenizer, prompt, "</think>\n\nA rake." + END, think_budget=0)


def test_a_plain_reply_needs_no_mask(tokenizer):
    constraint = Constraint(grammar_for(tokenizer, ask(tokenizer, think=True)))
    assert constraint.allowed(sampled(tokenizer, "Hm.</think>Hello" + END)) is None


@pytest.mark.parametrize("seed", [1])
def test_the_masks_after_drafts_are_those_of_single_steps(tokenizer, seed):
    random = Random(seed)
    prompt = ask(tokenizer, tools=[tool("f", {"a": BOOLEAN}, ["a"], strict=True)], schema=BOOLEAN, think=True)
    ids = babble(tokenizer, prompt, seed, think_budget=3, bias={sampled(tokenizer, "<")[0]: 9})
    grammar = grammar_for(tokenizer, prompt, think_budget=3)
    single, drafted = Constraint(grammar), Constraint(grammar)
    everything = np.ones((1, tokenizer.size), bool)
    expected = []
    for token in ids:
        expected.append((everything if (allowed := single.allowed()) is None else allowed)[0])
        single.accept([token])
    for place, token in enumerate(ids):
        right = ids[place:-1][: random.randrange(7)]
        drafts = [*right, random.randrange(tokenizer.size)]
        allowed = everything if (allowed := drafted.allowed(drafts)) is None else allowed
        assert (allowed[: len(right) + 1] == expected[place : place + len(right) + 1]).all()
        assert drafted.legal(drafts)[: len(right)] == right
        drafted.accept([token])
