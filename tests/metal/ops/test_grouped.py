"""Routed experts in prefill: the grouped matmul, and MLX's products in its place."""

import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.config import MAX_SHORT_TOKENS
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.examples import random_matrix, random_rows, random_slots
from ds4mlx.metal.launch import Launcher
from ds4mlx.metal.op import close
from ds4mlx.metal.ops.grouped import (
    EXPERT_OUTPUTS,
    TENSOR_EXPERT_OUTPUTS,
    expert_outputs,
    expert_outputs_by_mlx,
    group_by_slot,
)
from ds4mlx.metal.tuning import tuner
from ds4mlx.quant.matrix import DENSE, FP4, FP8, ExpertStack, Format
from tests.metal.ops.test_matvec import check_offsets_past_32_bits

BF16, F32 = mx.bfloat16, mx.float32
slow = pytest.mark.slow
LONG = MAX_SHORT_TOKENS + 1


def arguments(rows, dtype=F32, format=FP4, experts=4, dim=160, inner=32, chosen=2):
    """160 columns leave a block of 128 unfilled, and some slots are -1."""
    shapes = (inner, dim), (dim, inner), (inner, dim)
    stack = ExpertStack(*(random_matrix(format, (experts, *shape), seed) for seed, shape in enumerate(shapes)))
    return random_rows((rows, dim), dtype), random_slots(rows, chosen, experts + 1) - 1, stack, 1.0


def grouped(*args):
    return EXPERT_OUTPUTS.launch(Launcher(), *args)


@pytest.mark.parametrize(
    "format, dtype",
    [
        (FP4, BF16),
        (FP4, F32),
        (Format("affine", 3, 32), F32),
        *(pytest.param(format, F32, marks=slow) for format in [FP8, *(Format("affine", b, 32) for b in (2, 4, 6))]),
    ],
    ids=str,
)
def test_the_kernel_equals_the_reference(gpu, format, dtype):
    x, *rest = args = arguments(23, dtype, format)
    assert close(grouped(*args), expert_outputs(x.astype(F32), *rest).astype(dtype), args)


@slow
def test_the_released_widths(gpu):
    args = arguments(9, experts=1, dim=5120, inner=2304, chosen=1)
    assert close(grouped(*args), expert_outputs(*args), args)


@slow
@pytest.mark.parametrize("op", [EXPERT_OUTPUTS, TENSOR_EXPERT_OUTPUTS], ids=lambda op: op.name)
def test_offsets_past_32_bits_with_packed_scales(simulator, op):
    x, slots, stack, limit = arguments(5, BF16)
    check_offsets_past_32_bits(simulator, op, x, slots, ExpertStack(*(matrix.packed() for matrix in stack)), limit)


def test_a_choice_has_the_same_bits_in_any_slot_and_company(gpu):
    x, slots, stack, limit = arguments(23)
    whole = grouped(x, slots, stack, limit)
    places = mx.array([3, 3, 2, 0, 1, 0, 1])  # a pool, in which the experts lie in slots 3, 6, 2 and 1
    pool = ExpertStack(*(matrix[places] for matrix in stack))
    moved = mx.array([3, 6, 2, 1, -1])[slots][5:]
    hits, misses = (grouped(x[5:], mx.where(keep, moved, -1), pool, limit) for keep in (moved > 2, moved <= 2))
    assert mx.array_equal(hits + misses, whole[5:]) and hits.any() and misses.any()


@pytest.mark.parametrize("seed", range(20))
def test_each_choice_is_in_one_group_of_its_slot(seed):
    random = np.random.default_rng(seed)
    experts = int(random.choice([1, 3, 40, 5000]))
    slots = (random.zipf(1.5, (random.integers(9, 300), 3)) % (experts + 1) - 1).astype(np.int32)
    groups = [group[group >= 0] for group in np.array(group_by_slot(mx.array(slots), experts)) if group[0] >= 0]
    assert sorted(np.concatenate(groups)) == list(range(slots.size))
    assert all(len(set(slots.flatten()[group])) == 1 for group in groups)
    assert len(groups) == sum(-(-count // 32) for count in np.unique(slots, return_counts=True)[1])


def test_an_expert_is_loaded_once_for_eight_of_its_rows(simulator):
    x, _, stack, limit = arguments(24, dim=128, inner=128)
    slots = mx.array([[0, 1]] * 8 + [[0, -1]] * 9 + [[3, -1]] * 7)
    with simulator.recording() as launches:
        grouped(x, slots, stack, limit)
    up, down = (each.loaded for each in launches)
    assert up["a"] == up["b"] == down["a"] == (3 + 1 + 1) * 128 * 128 // 2


@slow
def test_wide_tiles_give_the_bits_of_the_narrow_one(gpu):
    x, slots, stack, limit = args = arguments(LONG, experts=5, dim=32, chosen=1)
    options = tuner.options_of(EXPERT_OUTPUTS, args)
    narrow = grouped(x[1:], slots[1:], stack, limit)
    for tile in options.launches:
        assert mx.array_equal(EXPERT_OUTPUTS.launch(Launcher({options.job: tile}), *args)[1:], narrow)


@slow
def test_tuning_chooses_a_long_prompts_tile(simulator, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuner, "LEAST_BYTES", 0)
    monkeypatch.setattr(tuner, "race", lambda runs, _: {name: 1 + (name != "32x16") for name in runs})
    choices = {}
    tuner.Tuner(choices).tune(EXPERT_OUTPUTS, arguments(LONG, dim=32, chosen=1))
    assert list(choices.values()) == ["32x16"]


def test_dense_experts_go_to_mlx(gpu):
    x, slots, *rest = args = arguments(9, format=DENSE)
    assert close(Ops("metal").expert_outputs(*args), expert_outputs(x, slots, *rest), args)


@pytest.mark.parametrize("absent", [0, 1, 4], ids=["none absent", "some", "all"])
def test_mlx_multiplies_bounded_rows_and_skips_what_is_absent(monkeypatch, absent):
    x, _, stack, limit = arguments(11)
    slots = mx.maximum(random_slots(11, 2, 4) - absent, -1)
    expected = expert_outputs(x, slots, stack, limit)
    gathered, product = [], mx.gather_qmm
    monkeypatch.setattr(mx, "gather_qmm", lambda x, *a, **k: gathered.append(len(x)) or product(x, *a, **k))
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.cpu))  # where a group is one choice
    monkeypatch.setattr("ds4mlx.metal.ops.grouped._MOST_ROWS", 8)
    assert mx.allclose(expert_outputs_by_mlx(x, slots, stack, limit), expected, atol=1e-6)
    assert max(gathered, default=0) <= 8 and sum(gathered) == 3 * (slots >= 0).sum()
