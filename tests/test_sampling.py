"""Sampled tokens follow the intended distribution, and depend on the seed and the position alone."""

import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.options import GenerationOptions
from ds4mlx.sampling import Sampler

SHARES = np.array([0.05, 0.4, 0.02, 0.25, 0.18, 0.1])
LOGITS = mx.array(np.log(SHARES).astype(np.float32))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"top_k": 2}, SHARES * (SHARES >= 0.25)),
        ({"top_p": 0.7}, SHARES * (SHARES >= 0.18)),
        ({"top_p": 0}, SHARES == 0.4),
        ({"min_p": 0.2}, SHARES * (SHARES >= 0.1)),
        ({"temperature": 2, "min_p": 0.4}, SHARES**0.5 * (SHARES >= 0.1)),
        ({"repetition_penalty": 2}, SHARES * [1, 0.4, 1, 1, 1, 1]),
    ],
)
def test_the_distribution(settings, weights):
    draws, sampler = 6000, Sampler(GenerationOptions(seed=0, **settings), 6, [1])
    counts = np.bincount(np.array(sampler.choose(mx.broadcast_to(LOGITS, (draws, 6)))), minlength=6)
    expected = draws * weights / weights.sum()
    assert not counts[expected == 0].any()
    assert ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum() < 20.5  # chi-squared, p = 0.001


def test_a_block_is_chosen_as_its_tokens_would_be_one_by_one():
    params = GenerationOptions(seed=5, top_p=0.9, presence_penalty=1, frequency_penalty=0.5, repetition_penalty=1.2)
    logits, single, tokens = mx.random.normal((8, 6), key=mx.random.key(0)), Sampler(params, 6, [2, 3]), []
    for row in logits:
        tokens += single.choose(row[None]).tolist()
        single.accept(tokens[-1:])
    assert Sampler(params, 6, [2, 3]).choose(logits, tokens[:-1]).tolist() == tokens


def test_the_repetition_penalty_lowers_a_positive_logit_too():
    sampler = Sampler(GenerationOptions(temperature=0, repetition_penalty=2), 3, [0])
    assert sampler.choose(mx.array([[3.0, 2.0, 1.0], [4.5, 2.0, 1.0]])).tolist() == [1, 0]


def test_presence_and_frequency_count_the_reply_alone():
    sampler = Sampler(GenerationOptions(temperature=0, presence_penalty=0.3, frequency_penalty=0.1), 6, [1] * 9)
    assert sampler.choose(mx.stack([LOGITS] * 3), [1, 1]).tolist() == [1, 1, 3]


@pytest.mark.parametrize("size", [0, 1, 3, 5, 40, None, 10**30])
def test_the_repetition_penalty_covers_the_latest_tokens_with_drafts_or_without(size):
    random = np.random.default_rng(0)
    tokens = random.integers(12, size=4).tolist()
    sampler = Sampler(
        GenerationOptions(temperature=0, repetition_penalty=1e3, repetition_context_size=size), 99, tokens
    )
    for _ in range(8):
        drafts = random.integers(12, size=random.integers(6)).tolist()
        logits = random.uniform(1, 2, (1 + len(drafts), 99)).astype(np.float32) * (np.arange(99) < 13)
        expected = []
        for row in range(len(logits)):
            earlier = [*tokens, *drafts[:row]]
            covered = earlier if size is None else earlier[max(len(earlier) - size, 0) :]
            expected.append(int(np.where(np.isin(np.arange(99), covered), 0, logits[row]).argmax()))
        assert sampler.choose(mx.array(logits), drafts).tolist() == expected
        tokens = [*tokens, *sampler.accept(drafts[:2] or [3])]


@pytest.mark.parametrize(("options", "chosen"), [({"min_tokens": 2}, [3, 3, 1, 1]), ({"ignore_eos": True}, [3] * 4)])
def test_the_end_token_is_held_back(options, chosen):
    sampler = Sampler(GenerationOptions(temperature=0, **options), 6, [0], eos_id=1)
    assert sampler.choose(mx.stack([LOGITS] * 4), [3, 3, 3]).tolist() == chosen


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_a_row_with_a_logit_that_is_not_finite_gives_no_token(value):
    sampler = Sampler(GenerationOptions(temperature=0), 3, [0])
    logits = mx.array([[0.0, 1.0, -1.0], [0.0, value, -1.0], [-float("inf")] * 3])
    assert sampler.choose(logits, [1, 1]).tolist() == [1, sampler.not_finite, sampler.not_finite]
