"""A reply is the same alone and in any batch."""

import random

import mlx.core as mx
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


@slow
@pytest.mark.parametrize("slots", [None, 5])
@pytest.mark.parametrize("seed", range(4))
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


def kill_steps_at_random(runner, chance):
    """A killed step leaves rubbish in all of its caches."""
    step = runner.step

    def unreliable(segments):
        if chance.random() > 0.06:
            return step(segments)
        for segment in segments:
            for buffer in *segment.cache.rings, *segment.cache.tables:
                buffer.data = mx.ones_like(buffer.data)
        raise RuntimeError("[METAL] Command buffer execution failed: Impacting Interactivity")

    runner.step = unreliable


@slow
@pytest.mark.parametrize(("seed", "slots"), [(2, None), (1, 5)])
def test_nor_do_cached_turns_idle_prefills_and_killed_steps(small, tmp_path, seed, slots):
    chance = random.Random(seed)
    conversations = [[20]]
    turns = []
    with ds4mlx.load(small, prefill_chunk=16, expert_slots=slots, max_sequences=4, cache_dir=tmp_path) as engine:
        stepper = Stepper(engine)
        kill_steps_at_random(engine._executor.runner, chance)
        for _ in range(12):
            prompt = [*chance.choice(conversations[-3:]), *chance.choices(range(20, 40), k=chance.randint(1, 9))]
            turns.append(
                stepper.add(prompt, chance.randint(2, 12), shared=True, logprobs=0, draft=chance.random() < 0.5)
            )
            for _ in range(chance.choice([1, 6, 30])):
                stepper.scheduler._idle_since -= 2  # as if that many seconds had passed
                stepper.step()
            if stepper.open and chance.random() < 0.2:
                stepper.close(chance.choice(stepper.open))
            conversations.append([*prompt, *turns[-1].tokens])
        stepper.run()
        del engine._executor.runner.step
        assert any(turn.stats.cached_tokens for turn in turns)
        assert any(not turn.request.may_retry and not turn.error for turn in turns)
        for turn in filter(lambda turn: turn.tokens, turns):
            cold = stepper.alone(turn.request.prompt.ids, len(turn.tokens), logprobs=0)
            assert turn.stream._logprobs == cold.stream._logprobs
            assert turn.session.tokens == cold.session.tokens
