"""A step over several sequences gives each the bits that it gets alone."""

import random
from itertools import accumulate, pairwise

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.engine.forward import Forward, run_forward
from ds4mlx.engine.runner import Segment
from ds4mlx.engine.sequence import Sequence
from tests.variants import VARIANTS, build, v4, v41

LENGTHS = [0, 1, 2, 7, 14, 23, 30, 41]  # empty, inside a group, under and over the top-k, and pruned by candidates
STEPS = [[1] * 8, [3, 1, 4], [1, 1], [2, 6], [1, 2, 1, 1, 2]]


@pytest.fixture(scope="module", params=[v41, v4])
def folder(request, tmp_path_factory):
    return build(request.param(), tmp_path_factory.mktemp("batched"))


def prefilled(runner, ids):
    sequence = Sequence(runner.new_cache(256))
    sequence.tokens.extend(ids)
    list(run_forward(runner, sequence, Forward(len(ids))))
    return sequence.cache


def check_batched_equals_alone(runner, lengths, steps):
    draw = random.Random(0)

    def tokens(count):
        return [draw.randrange(20, 280) for _ in range(count)]

    prompts = [tokens(length) for length in lengths]
    pairs = [(prefilled(runner, prompt), prefilled(runner, prompt)) for prompt in prompts]
    for counts in steps:
        members = [(*pair, tokens(count)) for pair, count in zip(draw.sample(pairs, len(counts)), counts, strict=True)]
        logits = runner.step([Segment(batched, ids) for batched, _, ids in members])
        for (batched, alone, ids), (start, end) in zip(members, pairwise([0, *accumulate(counts)]), strict=True):
            assert mx.array_equal(logits[start:end], runner.step([Segment(alone, ids)]))
            assert all(mx.array_equal(a, b) for a, b in zip(batched.arrays, alone.arrays, strict=True))
            accepted = ids[: draw.randint(1, len(ids))]
            for cache in batched, alone:
                cache.tokens += accepted
                cache.set_length(len(cache.tokens))


@pytest.mark.parametrize("slots", [None, 5], ids=["resident", "streamed"])
def test_batched_equals_alone(folder, slots):
    with ds4mlx.load(folder, expert_slots=slots) as engine:
        check_batched_equals_alone(engine._executor.runner, LENGTHS, STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_batched_equals_alone_at_other_sizes_in_float32(variant, tmp_path):
    with ds4mlx.load(build(VARIANTS[variant], tmp_path), dtype="float32") as engine:
        check_batched_equals_alone(engine._executor.runner, LENGTHS, STEPS)


@pytest.mark.slow
def test_batched_equals_alone_on_the_kernels(folder, gpu):
    with ds4mlx.load(folder, kernels="metal") as engine:
        check_batched_equals_alone(engine._executor.runner, [0, 23, 30], [[1, 1, 1], [2, 1]])


def test_a_step_that_does_not_fit_is_refused_before_any_write(small):
    with ds4mlx.load(small) as engine:
        first, second = (engine._executor.runner.new_cache(64) for _ in range(2))
        for segments in [], [(first, [])], [(first, [5] * 5), (second, [5] * 4)], [(first, [5]), (first, [6])]:
            with pytest.raises(ValueError, match="step"):
                engine._executor.runner.step([Segment(*segment) for segment in segments])
        assert first.capacity == second.capacity == 0
