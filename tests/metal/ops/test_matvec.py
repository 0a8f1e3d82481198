"""The dense and the expert matvecs: kernel = reference, a row alone = a row in a step, and the bytes loaded."""

import re
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.checkpoint.weights import compact_scales
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.examples import random_matrix, random_rows, random_slots
from ds4mlx.metal.launch import Launcher
from ds4mlx.metal.op import arrays, same_bits
from ds4mlx.metal.ops.experts import EXPERT_DOWN, EXPERT_UP, expert_down
from ds4mlx.metal.ops.layouts import Layout, layouts
from ds4mlx.metal.ops.matvec import LINEAR, LINEAR_PAIR, SWIGLU
from ds4mlx.metal.tuning.trials import order_sensitive_inputs
from ds4mlx.metal.tuning.tuner import options_of
from ds4mlx.quant.matrix import DENSE, FP4, FP8, ExpertStack, Form, Format, Matrix
from ds4mlx.quant.packed_scales import exception_table

BF16, F16, F32 = mx.bfloat16, mx.float16, mx.float32
slow = pytest.mark.slow


def affine(bits, group=64):
    return Format("affine", bits, group)


def check(op, args, launcher=None):
    """Against the reference on float32 inputs, which is exact: so a bfloat16 result may be off by its one rounding."""
    got = arrays(op.launch(Launcher() if launcher is None else launcher, *args))
    exact = [F32 if isinstance(arg, mx.Dtype) else arg for arg in args[1:]]
    for a, b, reference in zip(
        got, arrays(op.reference(args[0].astype(F32), *exact)), arrays(op.reference(*args)), strict=True
    ):
        assert (a.shape, a.dtype) == (reference.shape, reference.dtype)
        rounding = 0 if a.dtype == F32 else 2**-8
        np.testing.assert_allclose(a.astype(F32), b, rtol=rounding, atol=2e-5 * mx.abs(b).max().item())


def check_rows(run, op, args):
    together = arrays(run(*args))
    for row in range(len(args[0])):
        alone = run(*(arg[row : row + 1] for arg in args[: op.row_args]), *args[op.row_args :])
        assert all(mx.array_equal(a[row : row + 1], b) for a, b in zip(together, arrays(alone), strict=True))


def arguments(op, rows, dtype, first=FP4, second=FP8, width=192, height=21, chosen=3):
    """Sizes that fill neither the last tile nor every lane."""
    x, slots = random_rows((rows, width), dtype), random_slots(rows, chosen, chosen + 2) - 1  # some are -1
    if op in (EXPERT_UP, EXPERT_DOWN):
        a, b = (random_matrix(format, (chosen + 1, height, width), i) for i, format in enumerate((first, second)))
        if op is EXPERT_UP:
            return x, slots, ExpertStack(a, a, b), 1.0
        weights, shared = random_rows((rows, chosen), F32, 1), random_rows((rows, height), F32, 2)
        return random_rows((rows, chosen, width), dtype), slots, weights, shared, a
    a, b = random_matrix(first, (height, width)), random_matrix(second, (height if op is SWIGLU else 5, width), 1)
    return {LINEAR: (x, a, dtype), SWIGLU: (x, a, b, 1.0)}.get(op, (x, a, b, dtype))


every_op = pytest.mark.parametrize("op", [LINEAR, LINEAR_PAIR, SWIGLU, EXPERT_UP, EXPERT_DOWN], ids=lambda op: op.name)


@every_op
@pytest.mark.parametrize(
    "rows, dtype",
    [(1, BF16), (6, BF16), *(pytest.param(*case, marks=slow) for case in [(8, BF16), (1, F32), (6, F32), (8, F32)])],
    ids=str,
)
def test_kernel_equals_reference(gpu, op, rows, dtype):
    check(op, arguments(op, rows, dtype))


@every_op
@pytest.mark.parametrize("kernels", ["metal", "ops"])
def test_a_row_has_the_same_bits_alone(request, op, kernels):
    if kernels == "metal":
        request.getfixturevalue("gpu")
    check_rows(getattr(Ops(kernels), op.name), op, arguments(op, 8, F32))


@pytest.mark.parametrize(
    "format, dtype",
    [(DENSE, BF16), (DENSE, F16), (DENSE, F32), (FP8, BF16), (FP4, BF16), (affine(4, 32), F16), (affine(8, 128), F32)]
    + [(affine(bits), BF16) for bits in (2, 3, 5, 6)],
    ids=str,
)
def test_every_weight_is_decoded_exactly(gpu, format, dtype):
    w, identity, launcher = random_matrix(format, (32, 128), dtype=dtype), mx.eye(128), Launcher()
    columns = [LINEAR.launch(launcher, identity[i : i + 1], w, F32) for i in range(0, 128, 3)]  # 3 and 32 are coprime
    np.testing.assert_allclose(mx.concatenate(columns).T, w.dequantize()[:, ::3], rtol=0, atol=2e-8 * (dtype == F32))


@pytest.mark.parametrize("op", [EXPERT_UP, EXPERT_DOWN], ids=lambda op: op.name)
@pytest.mark.parametrize("first, second", [(affine(2), affine(3)), pytest.param(DENSE, FP4, marks=slow)], ids=str)
def test_experts_in_other_formats_and_more_than_simd_groups(gpu, op, first, second):
    check(op, arguments(op, 2, BF16, first, second, chosen=9))


@pytest.mark.parametrize("format, count", [(DENSE, 1), (affine(3), 256)], ids=["head", "pool"])
def test_a_reference_converts_no_whole_head_or_pool(monkeypatch, format, count):
    monkeypatch.setattr("ds4mlx.metal.tiles.TILE_BYTES", 1 << 16)
    x, w = random_rows((1, 1, 256), F32), random_matrix(format, (count, 32, 256) if count > 1 else (4096, 256))
    zeros = mx.zeros((1, 1), mx.int32), mx.zeros((1, 1)), mx.zeros((1, 32))
    mx.eval(x, zeros)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(expert_down(x, *zeros, w) if count > 1 else LINEAR.reference(x.squeeze(0), w, F32))
    assert mx.get_peak_memory() - before < w.arrays[-1].nbytes


@pytest.mark.parametrize("op", [LINEAR, LINEAR_PAIR, SWIGLU], ids=lambda op: op.name)
def test_tile_scales_change_no_bit(gpu, op):
    x, (a, b) = random_rows((2, 128), BF16), (random_matrix(FP8, (64, 128), seed, tiled=True) for seed in range(2))

    def run(a, b):
        args = {LINEAR: (mx.tile(x, 2), a.split(2), F32), SWIGLU: (x, a, b, 1.0)}.get(op, (x, a, b, F32))
        return mx.concatenate(list(arrays(op.launch(Launcher(), *args))))

    assert a.split(2).step_arrays[1].size == 2 * 4
    assert mx.array_equal(run(a, b), run(Matrix(FP8, *a.arrays), Matrix(FP8, *b.arrays)))


def test_only_scales_that_repeat_are_read_by_tile():
    tiled = Matrix(FP8, *random_matrix(FP8, (64, 128), tiled=True).arrays)
    assert compact_scales(tiled).step_arrays[1].tolist() == tiled.arrays[1][::32].tolist()
    tiled.arrays[1][63, 3] += 1
    assert compact_scales(tiled) is tiled


def test_a_stack_bound_by_its_first_expert_gives_the_same_bits(gpu):
    x, slots, stack, limit = args = arguments(EXPERT_UP, 6, BF16)
    views = ExpertStack(*(matrix.bound_by_first() for matrix in stack))
    assert len(views.w1.step_arrays[0]) == 1
    assert mx.array_equal(EXPERT_UP.launch(Launcher(), x, slots, views, limit), EXPERT_UP.launch(Launcher(), *args))


def test_groups_take_their_own_piece(gpu):
    check(LINEAR, (random_rows((2, 3 * 96), BF16), random_matrix(FP8, (3, 7, 96)), F32))


@pytest.mark.parametrize("bits", [pytest.param(4, marks=slow), 5, pytest.param(6, marks=slow)])
@pytest.mark.parametrize("op", [LINEAR, LINEAR_PAIR, SWIGLU], ids=lambda op: op.name)
def test_low_bit_dense_weights_are_batch_invariant(gpu, op, bits):
    args = arguments(op, 3, BF16, affine(bits), affine(bits))
    check(op, args)
    check_rows(lambda *some: op.launch(Launcher(), *some), op, args)


def test_one_output_with_its_scale_in_constant_memory(gpu):
    check(LINEAR, (random_rows((1, 32), F32), random_matrix(FP8, (1, 32)), F32))


@every_op
@slow
def test_every_layout(gpu, monkeypatch, op):
    args = arguments(op, 2, F32, FP8, width=2080, height=19)
    for layout in Layout(16, 4, 2), Layout(8, 2, 8), Layout(32, 1, 4):
        monkeypatch.setattr(f"{op.reference.__module__}.layouts", lambda *_, layout=layout, **__: [layout])
        check(op, args)


@pytest.mark.parametrize("w", [(DENSE, (3, 40)), (affine(2, 32), (2, 32))], ids=str)
def test_a_matrix_without_a_kernel_quietly_takes_the_reference(simulator, monkeypatch, caplog, w):
    monkeypatch.setattr("ds4mlx.metal.launch.available", lambda: True)
    ops, odd = Ops("auto"), (random_rows((1, w[1][1]), BF16), random_matrix(*w), F32)
    with simulator.recording() as launches:
        assert mx.array_equal(ops.linear(*odd), LINEAR.reference(*odd))
        assert not launches
        ops.linear(*arguments(LINEAR, 1, BF16))
    assert len(launches) == 1 and not ops.dropped and not caplog.records


@pytest.mark.parametrize("rows", [1, 6, 8])
def test_a_step_is_one_launch_that_loads_each_weight_once(simulator, rows):
    x, a, b = random_rows((rows, 256), BF16), random_matrix(FP8, (32, 256)), random_matrix(DENSE, (16, 256))
    with simulator.recording() as launches:
        LINEAR_PAIR.launch(Launcher(), x, a, b, BF16)
    (launch,) = launches
    assert (launch.loaded["a"], launch.loaded["b"]) == (a.arrays[0].nbytes, b.nbytes)
    assert launch.loaded["a_scales"] == 2 * a.arrays[1].nbytes  # two neighbouring lanes share a scale, in one load
    assert launch.loaded["x"] == x.nbytes * 48 // 2  # each load of x serves two outputs


@pytest.mark.parametrize("op", [EXPERT_UP, EXPERT_DOWN], ids=lambda op: op.name)
def test_an_expert_is_loaded_once_for_four_of_its_rows(simulator, op):
    x, _, *rest = arguments(op, 6, BF16, height=32, chosen=6)
    slots = mx.array([[0, 1, 2, 3, -1, -1]] * 4 + [[0, 4, 5, 5, -1, -1]] * 2)
    with simulator.recording() as launches:
        op.launch(Launcher(), x, slots, *rest)
    (launch,) = launches
    assert launch.loaded["a"] == (6 + 1) * 32 * 192 // 2


@pytest.mark.parametrize("op", [EXPERT_UP, EXPERT_DOWN], ids=lambda op: op.name)
def test_six_rows_with_a_third_of_their_choices_repeated(simulator, op):
    """All six rows choose two of the experts, which so take two groups each."""
    x, _, *rest = arguments(op, 6, BF16, height=32, chosen=6)
    stack = random_matrix(FP4, (24, 32, 192))
    rest = (
        [ExpertStack(stack, stack, random_matrix(FP8, (24, 32, 192))), 1.0] if op is EXPERT_UP else [*rest[:2], stack]
    )
    slots = mx.array([[0, 1, *(2 + (4 * row + k) % 22 for k in range(4))] for row in range(6)])
    with simulator.recording() as launches:
        op.launch(Launcher(), x, slots, *rest)
    assert launches[0].loaded["a"] <= 1.25 * stack.arrays[0].nbytes


@every_op
@pytest.mark.parametrize("rows", [pytest.param(1, marks=slow), 6])
def test_every_layout_that_tuning_can_choose_gives_a_row_the_same_bits(gpu, op, rows):
    args = order_sensitive_inputs(op, arguments(op, rows, F32, FP8, width=512, height=32), rows)
    options = options_of(op, args)
    alone = op.launch(Launcher(), *op.select(args, slice(-1, None)))
    assert len(options.launches) > 1 and arrays(alone)[0].any()
    for layout in options.launches:
        together = op.launch(Launcher({options.job: layout}), *args)
        assert same_bits(alone, tuple(array[-1:] for array in arrays(together)))


@pytest.mark.parametrize("op", [EXPERT_UP, EXPERT_DOWN], ids=lambda op: op.name)
@pytest.mark.parametrize("rows", [1, pytest.param(6, marks=slow)])
def test_packed_scales_change_no_bit(gpu, op, rows):
    """Rows of 50 scales end inside their third word, and one block in ten is an exception."""
    plain = random_matrix(FP4, (4, 16, 1600))
    random = np.random.default_rng(0)
    scales = random.integers(119, 121, (4, 16, 50)) + 3 * (random.random((4, 16, 50)) < 0.005)
    plain = Matrix(FP4, plain.arrays[0], mx.array(scales, mx.uint8))
    args = arguments(op, rows, F32, width=1600, height=16)

    def run(function, w):
        return function(*args[:2], ExpertStack(w, w, w), 1.0) if op is EXPERT_UP else function(*args[:-1], w)

    packed = plain.packed().bound_by_first()
    assert 0 < packed.exceptions[0] < 40
    for function in op.reference, lambda *each: op.launch(Launcher(), *each):
        assert mx.array_equal(run(function, packed), run(function, plain))


def test_packed_scales_of_another_layer_read_nothing_past_the_table(gpu):
    *args, w = arguments(EXPERT_DOWN, 1, F32, width=1600, height=16)
    w = w.packed().with_exceptions(exception_table(np.empty((0, 24), np.uint8)))
    check(EXPERT_DOWN, (*args, w))


@pytest.mark.parametrize(
    "format, height, width",
    [
        (FP8, 1792, 5120),
        (FP8, 32768, 1280),
        (FP8, 8192, 4096),
        (FP8, 5120, 8192),
        (FP8, 5120, 2304),
        (DENSE, 384, 5120),
    ],
)
def test_the_released_shapes_fill_80_cores(format, height, width):
    form = Form(format, height, width, BF16)
    first = layouts(form, height, 1)[0]
    assert first.tiles(height) >= 4 * 80 and first.tiles(height) * first.simds >= 15 * 80 and first.simds <= 8
    for rows in range(1, 9):
        among = layouts(form, height, rows)
        assert among[0].tiles(height) >= 2 * 80 and 2 <= len(among) <= 3
        assert {(layout.lanes, layout.simds) for layout in among} == {(first.lanes, first.simds)}


@slow
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("rows", [1, 6, 8])
@pytest.mark.parametrize(
    "op, format, outputs, width",
    [
        (LINEAR, FP8, 32768, 1280),
        (LINEAR, FP8, 5120, 8192),
        (LINEAR, DENSE, 129280, 5120),
        (LINEAR_PAIR, FP8, 1792, 5120),
        (SWIGLU, FP8, 2304, 5120),
        (EXPERT_UP, FP4, 6 * 2304, 5120),
        (EXPERT_DOWN, FP4, 5120, 2304),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_released_widths(gpu, monkeypatch, op, format, outputs, width, rows, dtype):
    """In the layout of the whole matrix, but on a few tiles of it."""
    monkeypatch.setattr(f"{op.reference.__module__}.layouts", lambda form, _, *more: layouts(form, outputs, *more))
    check(op, arguments(op, rows, dtype, format, format, width, height=32, chosen=6))


def check_offsets_past_32_bits(simulator, op, x, slots, *rest):
    """The kernel is shown the four experts behind 2^28 others, by moving its pointers back."""
    skipped = 1 << 28

    def far_along(name, names, outputs, source, header):
        def call(inputs, **launch):
            stacks = {n: x.size // 4 for n, x in zip(names, inputs, strict=True) if re.fullmatch("[ab](_scales)?", n)}
            moves = "".join(f"{n} -= {skipped * size}ul;" for n, size in stacks.items())
            return simulator.metal_kernel(name, names, outputs, moves + source, header)(inputs=inputs, **launch)

        return call

    near = op.launch(Launcher(), x, mx.abs(slots), *rest)
    with mock.patch.object(mx.fast, "metal_kernel", far_along):
        assert mx.array_equal(op.launch(Launcher(), x, mx.abs(slots) + skipped, *rest), near) and near.any()


@pytest.mark.parametrize("op", [EXPERT_UP, EXPERT_DOWN], ids=lambda op: op.name)
def test_offsets_past_32_bits(simulator, op):
    check_offsets_past_32_bits(simulator, op, *arguments(op, 1, BF16))
