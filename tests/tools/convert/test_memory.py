"""A conversion's peak memory does not grow with the model."""

import gc
import tracemalloc

import mlx.core as mx
import pytest

from ds4mlx import convert
from tests.checkpoint.small import small_config
from tests.support.make_checkpoint import make_checkpoint


def model(folder, layers, hollow=None, **changes):
    schedule = {"num_hidden_layers": layers, "compress_ratios": [0, 2, *[1] * (layers - 2), 0]}
    make_checkpoint(small_config(**schedule, **changes), folder, hollow=hollow)
    return folder


@pytest.mark.slow
def test_quantizing_twice_the_layers_takes_no_more_of_mlxs_memory(tmp_path):
    def peak(layers):
        source = model(tmp_path / f"source{layers}", layers, n_routed_experts=2, moe_intermediate_size=320)
        gc.collect()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        convert(source, tmp_path / f"out{layers}", "q2")
        return mx.get_peak_memory() - before

    assert 0 < peak(6) <= 1.25 * peak(3)


def test_copying_holds_only_a_small_part_of_a_layer(tmp_path):
    source = model(
        tmp_path / "source", 3, hollow=r"layers.*\.experts\.", n_routed_experts=48, moe_intermediate_size=4096
    )
    tracemalloc.start()
    try:
        conversion = convert(source, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < conversion.sizes["experts"][1] / 3 / 2
