"""Counts that stand for speed on a Mac, traced at the released sizes with nothing evaluated."""

from collections import Counter

import mlx.core as mx
import pytest

from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.engine.forward import Forward, run_forward
from ds4mlx.engine.sequence import Sequence
from tests.support.costs.graphs import Graph, as_on_metal, graph
from tests.support.costs.schedule import schedule
from tests.support.costs.traced import cache_at, flops, glue_bytes, hollow_runner, step_graph


@pytest.fixture(autouse=True)
def metal():
    with as_on_metal():
        yield


@pytest.fixture
def runner(metal):
    return hollow_runner(V41_FLASH)


def prefill(runner, start, end):
    sequence = Sequence(cache_at(runner, start))
    sequence.tokens.extend([7] * (end - start))
    sequence.cache.reserve(end + 8)
    return graph(lambda: (list(run_forward(runner, sequence, Forward(end))), sequence.cache.arrays))


@pytest.mark.parametrize("length", [4096, 4097], ids=["opening a pair", "closing one"])
def test_launches(runner, length):
    one, six = step_graph(runner, length), step_graph(runner, length, 6)
    for step in one, six:
        assert step.launches <= 970 and schedule(step).waves <= 570 and len(schedule(step).buffers) <= 14
    assert one.waits == six.waits == 0
    assert not one.flops and not six.flops  # so every product is a kernel of ours, which loads each weight once


def test_a_step_reads_fp8_scales_by_tile(runner):
    inputs = [value for node in step_graph(runner, 4096).named("linear", "swiglu") for value in node.inputs]
    assert 6e6 < sum(value.size for value in inputs if value.dtype == mx.uint8 and len(value.shape) == 2) <= 10e6
    assert not any(value.dtype == mx.uint8 and value.shape[0] == V41_FLASH.o_groups for value in inputs)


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
    (head,) = (node for node in draft.named("linear") if node.outputs[0].shape[1] == V41_FLASH.vocab_size)
    assert sum(value.size * value.dtype.size for value in head.inputs) <= 0.4e9


def test_a_long_context_is_neither_sorted_nor_copied_and_late_layers_score_only_candidates(runner):
    traced = step_graph(runner, 262_145)
    assert not traced.named("Sort", "ArgSort", "Partition", "ArgPartition", "Pad")
    assert all(node.outputs[0].size < 10**5 for node in traced.named("Concatenate"))
    scored = sorted(node.outputs[0].shape[1] for node in traced.named("index_scores"))
    assert scored[:4] == [16_384] * 4 and len(scored) == 8


@pytest.mark.parametrize("tokens", [9, 255])
def test_a_short_prompt_gathers_no_product(runner, tokens):
    traced = prefill(runner, 8192, 8192 + tokens)
    assert not traced.named("GatherQMM") and len(traced.named("grouped_matmul")) == 2 * runner.depth


def test_the_last_8k_of_a_128k_prompt(runner):
    traced = prefill(runner, 131_072 - 8192, 131_072)
    assert not traced.named("GatherQMM")
    assert traced.waits <= 130 and glue_bytes(traced) / 8192 <= 3e6
    assert all(node.inputs[0].dtype == mx.bfloat16 for node in traced.named("QuantizedMatmul"))
    buffers = [Graph([node for wave in buffer.waves for node in wave]) for buffer in schedule(traced).buffers]
    assert max(flops(buffer, V41_FLASH) for buffer in buffers) <= 1.3e12  # macOS kills a buffer that runs for long


@pytest.mark.slow
def test_a_cold_64k_prompt(runner):
    traced = prefill(runner, 0, 65_536)
    assert 17e9 < flops(traced, V41_FLASH) / 65_536 <= 19e9


@pytest.mark.slow
def test_the_largest_temporary_at_1m(runner):
    end = V41_FLASH.max_position_embeddings - 8
    assert max(prefill(runner, end - 4096, end).largest, step_graph(runner, end, 6).largest) <= 2e9
    mx.clear_cache()
