"""The dispatch point: which of kernel and reference runs, and what becomes of a kernel that fails."""

import mlx.core as mx
import pytest

from ds4mlx.errors import KernelError
from ds4mlx.metal import launch
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.examples import random_matrix, random_rows
from ds4mlx.quant.matrix import FP8

FAULTS = {"compile": ("Y(whole(parts, i))", "Y(hole(parts, i))"), "match": ("Y(whole(parts, i))", "Y(-parts[i])")}


def linear(ops, rows=1):
    return ops.linear(random_rows((rows, 64), mx.float32), random_matrix(FP8, (8, 64)), mx.float32)


def plant(monkeypatch, fault):
    """Spoils linear.metal, and makes "auto" take the simulator for a GPU."""
    read = launch._read
    monkeypatch.setattr(launch, "_read", lambda name: read(name).replace(*FAULTS[fault]))
    monkeypatch.setattr(launch, "available", lambda: True)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_dropped_with_one_notice(gpu, monkeypatch, caplog, fault):
    plant(monkeypatch, fault)
    ops = Ops("auto")
    for rows in 1, 1, 6:
        assert mx.array_equal(linear(ops, rows), linear(Ops("ops"), rows))
    assert list(ops.dropped) == ["linear"]
    (notice,) = caplog.messages
    assert "linear kernel" in notice and "ds4mlx doctor" in notice and "more slowly" in notice


def test_metal_is_unchecked(gpu, monkeypatch, caplog):
    plant(monkeypatch, "match")
    assert not mx.allclose(linear(Ops("metal")), linear(Ops("ops"))) and not caplog.messages


def test_metal_names_a_kernel_that_cannot_be_built(simulator, monkeypatch):
    plant(monkeypatch, "compile")
    with pytest.raises(KernelError, match="linear kernel cannot run"):
        linear(Ops("metal"))


def test_the_reference_runs_once_for_each_variant(simulator, monkeypatch):
    monkeypatch.setattr(launch, "available", lambda: True)
    products, product = [], mx.quantized_matmul
    monkeypatch.setattr(mx, "quantized_matmul", lambda x, *a, **k: products.append(len(x)) or product(x, *a, **k))
    ops = Ops("auto")
    for rows in 1, 1, 2, 2, 1:
        linear(ops, rows)
    assert products == [1, 1, 1] and not ops.dropped  # the reference takes two rows one by one


def test_auto_without_a_gpu_is_quietly_plain(monkeypatch, caplog):
    monkeypatch.setattr(launch, "available", lambda: False)
    assert mx.array_equal(linear(Ops("auto")), linear(Ops("ops"))) and not caplog.messages
