"""Counts that stand for speed on a Mac, traced at the released sizes with nothing evaluated."""

import mlx.core as mx
import pytest

from costs.graphs import as_on_metal, graph
from costs.traced import cache_at, flops, hollow_runner
from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.engine.runner import Segment
from ds4mlx.engine.state.sequence import Sequence
from ds4mlx.sampling import Sampler, SamplingParams


@pytest.fixture(autouse=True)
def metal():
    with as_on_metal():
        yield


@pytest.fixture
def runner(metal):
    return hollow_runner(V41_FLASH)


def step(runner, length, rows=1):
    """With sampling, and with all that it writes to the cache."""
    cache, sampler = cache_at(runner, length), Sampler(SamplingParams(seed=0), runner.config.vocab_size, ())
    return graph(lambda: (sampler.choose(runner.step([Segment(cache, [5] * rows)])), cache.arrays))


def prefill(runner, start, end):
    sequence = Sequence(runner, cache_at(runner, start))
    sequence.tokens.extend([7] * (end - start))
    sequence.cache.reserve(end + 8)
    return graph(lambda: (list(sequence.prefill(end)), sequence.cache.arrays))


@pytest.mark.parametrize("length", [4096, 4097], ids=["opening a pair", "closing one"])
def test_launches(runner, length):
    one, six = step(runner, length), step(runner, length, 6)
    assert one.launches <= 900 and six.launches <= 1.25 * one.launches
    assert one.waits == six.waits == 0
    assert not one.flops and not six.flops  # so every product is a kernel of ours, which loads each weight once


def test_v4_launches_a_layer(runner):
    v4 = hollow_runner(V4_FLASH)
    ours, theirs = (sum(step(r, 4096 + phase).launches for phase in range(4)) / r.depth for r in (v4, runner))
    assert ours <= 1.3 * theirs


def test_a_draft_never_waits(runner):
    cache = cache_at(runner, 4096)
    cache.tokens.append(5)
    draft = graph(lambda: runner.draft(cache))
    assert draft.waits == 0 and draft.launches <= 90


def test_a_long_context_is_neither_sorted_nor_copied_and_late_layers_score_only_candidates(runner):
    traced = step(runner, 262_145)
    assert not traced.named("Sort", "ArgSort", "Partition", "ArgPartition", "Pad")
    assert all(node.outputs[0].size < 10**5 for node in traced.named("Concatenate"))
    scored = sorted(node.outputs[0].shape[1] for node in traced.named("index_scores"))
    assert scored[:4] == [16_384] * 4 and len(scored) == 8


@pytest.mark.slow
def test_a_cold_64k_prompt(runner):
    traced = prefill(runner, 0, 65_536)
    assert 17e9 < flops(traced, V41_FLASH) / 65_536 <= 19e9
    assert max(node.inputs[0].shape[0] for node in traced.named("GatherQMM")) <= 32_768


@pytest.mark.slow
def test_the_largest_temporary_at_1m(runner):
    end = V41_FLASH.max_position_embeddings - 8
    assert max(prefill(runner, end - 4096, end).largest, step(runner, end, 6).largest) <= 2e9
    mx.clear_cache()
