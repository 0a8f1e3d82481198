"""Counts that stand for speed on a Mac, traced at the released sizes with nothing evaluated."""

from collections import Counter

import mlx.core as mx
import pytest

from costs.graphs import as_on_metal, graph
from costs.schedule import schedule
from costs.traced import cache_at, flops, hollow_runner, step_graph
from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.engine.state.sequence import Sequence


@pytest.fixture(autouse=True)
def metal():
    with as_on_metal():
        yield


@pytest.fixture
def runner(metal):
    return hollow_runner(V41_FLASH)


def prefill(runner, start, end):
    sequence = Sequence(runner, cache_at(runner, start))
    sequence.tokens.extend([7] * (end - start))
    sequence.cache.reserve(end + 8)
    return graph(lambda: (list(sequence.prefill(end)), sequence.cache.arrays))


@pytest.mark.parametrize("length", [4096, 4097], ids=["opening a pair", "closing one"])
def test_launches(runner, length):
    one, six = step_graph(runner, length), step_graph(runner, length, 6)
    assert one.launches <= 900 and six.launches <= 1.25 * one.launches
    assert schedule(one).waves <= 690 and len(schedule(one).buffers) <= 94
    assert one.waits == six.waits == 0
    assert not one.flops and not six.flops  # so every product is a kernel of ours, which loads each weight once


def weight_bindings(traced):
    """How often a product is launched on a matrix of each size. A launch loads its weights once for all its rows."""
    made = {value.name for node in traced.nodes if node.launches for value in node.outputs}
    inputs = [value for node in traced.named("linear", "swiglu") for value in node.inputs]
    return Counter(value.size for value in inputs if value.name not in made and value.size > 2**16)


def test_eight_sequences_share_a_step(runner):
    one, eight = step_graph(runner, 8192), step_graph(runner, 8192, sequences=8)
    assert eight.launches <= one.launches + 7 * 240
    assert schedule(eight).waves <= 850
    assert eight.waits == eight.flops == 0
    assert weight_bindings(eight) == weight_bindings(one) and weight_bindings(one).total() > 8 * runner.depth


def test_v4_launches_a_layer(runner):
    v4 = hollow_runner(V4_FLASH)
    ours, theirs = (sum(step_graph(r, 4096 + phase).launches for phase in range(4)) / r.depth for r in (v4, runner))
    assert ours <= 1.3 * theirs


def test_a_draft_never_waits(runner):
    cache = cache_at(runner, 4096)
    cache.tokens.append(5)
    draft = graph(lambda: runner.draft(cache))
    assert draft.waits == 0 and draft.launches <= 90


def test_a_long_context_is_neither_sorted_nor_copied_and_late_layers_score_only_candidates(runner):
    traced = step_graph(runner, 262_145)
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
    assert max(prefill(runner, end - 4096, end).largest, step_graph(runner, end, 6).largest) <= 2e9
    mx.clear_cache()
