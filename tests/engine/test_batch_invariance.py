"""A reply is the same alone and in any batch."""

import random

import numpy as np
import pytest

import ds4mlx
from tests.support.stepping import Stepper

slow = pytest.mark.slow


def record_logits(caller):
    """The bytes of each step's first row of logits, by its position."""
    request = caller.request
    choose = request.sampler.choose
    rows = {}

    def recording(logits, *arguments):
        rows[request.length] = np.array(logits[0]).tobytes()
        return choose(logits, *arguments)

    request.sampler.choose = recording
    return rows


def check_batches(engine, seed, count, longest):
    chance = random.Random(seed)
    stepper = Stepper(engine)
    calls = [
        {
            "prompt": chance.choices(range(20, 40), k=chance.choice([1, 5, chance.randint(1, longest)])),
            "max_tokens": chance.randint(3, 12),
            "seed": chance.randrange(100),
            "temperature": chance.choice([0, 0.7, 1.5]),
            "top_k": chance.choice([0, 5]),
            "repetition_penalty": chance.choice([1, 1.3]),
        }
        for _ in range(count)
    ]
    together = []
    for call in calls:
        caller = stepper.add(**call, draft=chance.choice([False, True, "auto"]))
        together.append((caller, record_logits(caller)))
        stepper.step(chance.choice([0, 0, 1, 3]))
        if stepper.open and chance.random() < 0.15:
            stepper.close(chance.choice(stepper.open))
    whole = list(stepper.open)
    stepper.run()
    assert max(map(len, stepper.batches)) > 1
    for call, (caller, rows) in zip(calls, together, strict=True):
        alone = stepper.add(**call)
        expected = record_logits(alone)
        stepper.run()
        assert caller.error is None
        assert caller.tokens == alone.tokens[: None if caller in whole else len(caller.tokens)]
        assert rows.items() <= expected.items()
        assert caller.session.tokens in ([], call["prompt"] + caller.tokens)


@pytest.mark.parametrize("slots", [None, 5])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in (1, 2, 3))])
def test_arrivals_lengths_and_cancellations_change_no_bit(small, seed, slots):
    with ds4mlx.load(small, prefill_chunk=16, expert_slots=slots, max_sequences=8) as engine:
        check_batches(engine, seed, count=10, longest=60)


@slow
@pytest.mark.parametrize("slots", [None, 12])
def test_nor_in_v4(v4_tiny, slots):
    with ds4mlx.load(v4_tiny, prefill_chunk=16, expert_slots=slots, max_sequences=8) as engine:
        check_batches(engine, 4, count=6, longest=150)


@slow
@pytest.mark.parametrize("slots", [None, 5])
def test_nor_on_the_kernels_of_a_mac(mac, small, slots):
    with ds4mlx.load(small, kernels="metal", prefill_chunk=16, expert_slots=slots, max_sequences=8) as engine:
        check_batches(engine, 5, count=8, longest=40)
    assert mac.counts.launches
