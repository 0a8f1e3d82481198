"""Prefill's products with MLX's matmuls, on a virtual Mac whose sums depend on the number of rows as Metal's do."""

import mlx.core as mx
import pytest

from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.examples import random_matrix, random_rows
from ds4mlx.metal.op import close
from ds4mlx.metal.ops.matvec import LINEAR, linear, native_linear
from ds4mlx.metal.tuning.trials import order_sensitive_inputs
from ds4mlx.quant.matrix import DENSE, FP8, Format

BF16, F32 = mx.bfloat16, mx.float32
ROWS = 1, 9, 33, 70, 300, 600
chips = pytest.mark.parametrize("mac", ["M4", pytest.param("M5", marks=pytest.mark.mac(m5=True))], indirect=True)


def prefill(ops, *args):
    with ops.prefill():
        return ops.linear(*args)


def orders(product, w, dtype=BF16, counts=ROWS):
    """How many different results a row gets in products of these numbers of rows."""
    width = w.shape[-1] * (w.shape[0] if len(w.shape) == 3 else 1)
    x, w, _ = order_sensitive_inputs(LINEAR, (random_rows((1, width), BF16), w, dtype), max(counts))
    return len({tuple(product(x[-rows:], w, dtype)[-1].tolist()) for rows in counts})


@pytest.mark.parametrize(("format", "dtype"), [(FP8, BF16), (DENSE, F32)], ids=["quantized", "dense"])
def test_mlx_alone_sums_in_several_orders(mac, format, dtype):
    assert orders(native_linear, random_matrix(format, (64, 1024)), dtype) >= 3


@chips
@pytest.mark.parametrize(
    ("format", "shape", "dtype"),
    [
        (FP8, (64, 1024), BF16),
        (FP8, (2, 32, 256), BF16),
        (Format("affine", 4, 64), (64, 256), F32),
        (DENSE, (24, 1024), F32),
        (DENSE, (64, 1024), BF16),
    ],
    ids=["quantized", "grouped", "affine", "router", "dense"],
)
def test_prefill_sums_in_one_order_with_no_check(mac, format, shape, dtype):
    ops = Ops("metal")
    w = random_matrix(format, shape)
    assert orders(lambda *args: prefill(ops, *args), w, dtype) == 1
    x = random_rows((5, w.shape[-1] * (shape[0] if len(shape) == 3 else 1)), BF16)
    assert close(prefill(ops, x, w, dtype), linear(x, w, dtype), (x,))


@pytest.mark.parametrize(
    ("other_order", "expected"),
    [(range(0), [128, 320, 640]), (range(129), [256, 320, 640]), (range(513, 9999), [128, 320, 256, 256, 256])],
    ids=["never", "for few rows", "for many"],
)
def test_sizes_at_which_mlx_sums_in_another_order_are_avoided(mac, monkeypatch, other_order, expected):
    """As a later MLX might. Only inputs that cancel show the difference."""

    def product(x, *args, **options):
        sizes.append(x.size // x.shape[-1])
        y = original(x.astype(F32), *args, **options)
        return (y * 1.01 if sizes[-1] in other_order and mx.abs(x).max() > 100 else y).astype(x.dtype)

    original = mx.quantized_matmul
    sizes = []
    monkeypatch.setattr(mx, "quantized_matmul", product)
    ops = Ops("ops")
    w = random_matrix(FP8, (32, 256))
    prefill(ops, random_rows((1, 256), BF16), w, BF16)  # the first result is checked, so it must be an ordinary one
    assert orders(lambda *args: prefill(ops, *args), w) == 1 and not ops.dropped
    sizes.clear()
    orders(lambda *args: prefill(ops, *args), w, counts=(1, 300, 600))
    assert sizes == expected


def test_a_matmul_that_is_wrong_gives_way_to_a_steps(mac, monkeypatch, caplog):
    def spoilt(x, *args, **options):
        return product(x, *args, **options) * (0 if x.ndim > 2 else 1)

    product = mx.quantized_matmul
    ops = Ops("ops")
    fingerprint = ops.fingerprint
    args = random_rows((20, 64), F32), random_matrix(FP8, (8, 64)), F32
    monkeypatch.setattr(mx, "quantized_matmul", spoilt)
    for _ in range(2):
        assert mx.allclose(prefill(ops, *args), linear(*args), atol=1e-5)
    (notice,) = caplog.messages
    assert list(ops.dropped) == ["linear in prefill"] and "slower" in notice and ops.fingerprint != fingerprint
