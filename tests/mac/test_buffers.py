"""Steady decoding takes every buffer from MLX's cache, at the released size and under the default plan."""

from itertools import pairwise
from statistics import median

import mlx.core as mx
import pytest

import ds4mlx

pytestmark = pytest.mark.slow


def occupy(nbytes):
    array = mx.zeros((int(nbytes) >> 20, 1 << 20), mx.uint8)
    mx.eval(array)
    return array


def new_buffers_a_token(mac, engine, tokens):
    """The median: how far the host runs ahead of the GPU varies, so now and then a step needs one buffer more."""
    events = ds4mlx.stream_generate(engine, list(range(20, 60)), max_tokens=tokens, seed=0, draft=False)
    counts = [mac.counts for _ in events]
    totals = {count.launches: count.new_buffers for count in counts}  # one for each step
    steady = list(totals.values())[-tokens // 2 :]
    return median(after - before for before, after in pairwise(steady))


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("streamed", marks=pytest.mark.mac("64GB", dry=True)),
        pytest.param("resident", marks=pytest.mark.mac("512GB", dry=True)),
    ],
)
def test_steady_decoding_allocates_no_new_buffer(hollow, mac, mode):
    with ds4mlx.load(hollow, kernels="metal", remember_experts=False) as engine:
        assert engine.plan.mode == mode
        held = [occupy(engine.plan.items["cache"] + engine.plan.items["prefixes"])]  # as if both were full
        assert new_buffers_a_token(mac, engine, 24) == 0

        held.append(occupy(0.96 * mac.device.max_recommended_working_set_size - mx.get_active_memory()))
        # Past 95%, MLX empties its cache at every miss. An expert cache gives memory back before that.
        assert (new_buffers_a_token(mac, engine, 6) > 100) == (mode == "resident")
