"""The plan's scratch against what runs really take, on the virtual Mac's allocator."""

import gc
import itertools

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.checkpoint.releases import V41_FLASH
from ds4mlx.checkpoint.synthetic import PlaceholderWeights
from ds4mlx.engine.forward import Forward, run_forward
from ds4mlx.engine.memory.scratch import Compute, scratch_bytes
from ds4mlx.engine.runner import ModelRunner
from ds4mlx.engine.sequence import Sequence
from ds4mlx.layers.linear import BuildContext
from ds4mlx.metal.dispatch import Ops
from tests.support.costs.traced import cache_at

slow = pytest.mark.slow


def peak_of(work):
    """The most memory that `work` adds to what is in use."""
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    work()
    return mx.get_peak_memory() - before


@pytest.mark.mac("512GB", dry=True)
@pytest.mark.parametrize(
    ("kernels", "start", "chunk", "layers"),
    [
        ("metal", 1024, 512, 3),  # a plain layer, one with Engram, and one that compresses and selects
        pytest.param("ops", 1024, 512, 3, marks=slow),
        pytest.param("metal", 32_768, 512, 21, marks=slow),  # up to the layer that nominates candidates
        pytest.param("ops", 262_144, 16, 21, marks=slow),
    ],
)
def test_a_prefill_at_the_released_sizes_stays_within_the_plan(mac, kernels, start, chunk, layers):
    config = V41_FLASH
    classes = np.arange(config.vocab_size) % config.engram.compressed_vocab_size
    context = BuildContext(config, PlaceholderWeights(config), Ops(kernels), mx.bfloat16)
    runner = ModelRunner(context, classes, chunk=chunk)
    sequence = Sequence(cache_at(runner, start))
    sequence.tokens.extend([7] * chunk)
    peak = peak_of(lambda: list(itertools.islice(run_forward(runner, sequence, Forward(start + chunk)), 1 + layers)))
    assert 0 < peak <= scratch_bytes(config, start + chunk, chunk, 0, Compute(plain_ops=kernels == "ops"))


@slow
@pytest.mark.mac("512GB", dry=True, m5=True)
def test_an_m5_stays_within_the_plan_at_the_end_of_a_128k_prompt(mac):
    test_a_prefill_at_the_released_sizes_stays_within_the_plan(mac, "metal", 130_072, 1000, 25)
    assert any(name.startswith("tensor_index_scores") for name in mac.built)


@pytest.mark.mac(dry=True)
@pytest.mark.parametrize("kernels", ["metal", pytest.param("ops", marks=slow)])
@pytest.mark.parametrize("slots", [None, 40])
def test_a_whole_reply_stays_within_the_plan(mac, v41_tiny, kernels, slots):
    with ds4mlx.load(v41_tiny, kernels=kernels, expert_slots=slots, context=512, prefill_chunk=128) as engine:
        session = engine.session(shared=False)
        peak = peak_of(lambda: session.generate([5 + n % 200 for n in range(500)], max_tokens=8, draft=True))
        assert 0 < peak <= engine.plan.items["scratch"] + engine.plan.items["cache"]


@pytest.mark.mac(dry=True)
def test_steady_decoding_allocates_no_buffer_under_the_limits_of_a_full_budget(mac, v41_tiny):
    def new_buffers_a_token(engine, tokens):
        """The median, as a step now and then runs further ahead of the GPU than any before it, and needs one more."""
        events = ds4mlx.stream_generate(engine, [5, 6], max_tokens=tokens, draft=False, temperature=0)
        totals = [mac.counts.new_buffers for event in events if isinstance(event, ds4mlx.Text)]
        return np.median(np.diff(totals))

    gc.collect()
    others = mx.get_active_memory()
    with ds4mlx.load(v41_tiny, kernels="metal", context=256) as engine:
        needed = engine.plan.total
    with ds4mlx.load(v41_tiny, kernels="metal", context=256, memory=others + needed) as engine:
        assert new_buffers_a_token(engine, 24) == 0
        mx.set_memory_limit(mx.get_active_memory())  # as when a plan has reached MLX's threshold
        mx.clear_cache()
        assert new_buffers_a_token(engine, 8) > 20
