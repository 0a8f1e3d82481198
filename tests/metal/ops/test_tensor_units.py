"""Prefill's kernels for an M5's tensor units: each equals its reference, and a row's bits depend on no other row."""

from functools import partial

import mlx.core as mx
import pytest

from ds4mlx.metal import launch
from ds4mlx.metal.launch import Launcher
from ds4mlx.metal.ops.attention import TENSOR_ATTEND
from ds4mlx.metal.ops.grouped import TENSOR_EXPERT_OUTPUTS
from ds4mlx.metal.ops.indexer import TENSOR_INDEX_SCORES
from ds4mlx.metal.selfcheck import Call, fault_of, independent
from ds4mlx.quant.matrix import FP4, FP8, ExpertStack, Format
from tests.metal.ops.test_grouped import arguments
from tests.metal.test_kernels import CONFIGS

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def tensor_units(gpu):
    if gpu is None and not launch.has_tensor_units():
        pytest.skip("needs an M5 or the simulator")


def check(op, args):
    run = partial(op.launch, Launcher())
    whole = run(*args)
    assert fault_of(op, whole, args) is None
    assert independent(op, run, args, whole, [1])


@pytest.mark.parametrize("config", ["v41-tiny", "v41", "v4"])
@pytest.mark.parametrize("op", [TENSOR_ATTEND, TENSOR_INDEX_SCORES], ids=["attend", "index_scores"])
def test_attention_and_index_scores(gpu, monkeypatch, op, config):
    if gpu and config != "v41-tiny":
        monkeypatch.setattr(gpu, "orders", list(gpu.orders)[:1])
    for args in op.examples(CONFIGS[config], 2, mx.bfloat16):
        check(op, args)
        check(op, Call(op, args).heavy_tailed(2))


@pytest.mark.parametrize("format", [FP4, FP8, Format("affine", 3, 32)], ids=str)
def test_experts(format):
    """Their groups have from a few choices to all 32."""
    check(TENSOR_EXPERT_OUTPUTS, arguments(53, mx.bfloat16, format, experts=2))


def test_packed_scales_change_no_bit():
    x, slots, stack, limit = arguments(5, mx.bfloat16)
    packed = ExpertStack(*(matrix.packed() for matrix in stack))
    assert mx.array_equal(*(TENSOR_EXPERT_OUTPUTS.launch(Launcher(), x, slots, w, limit) for w in (stack, packed)))
