"""Checks that are interrupted, checks during which Metal fails, and checks on several ranks."""

import mlx.core as mx
import pytest

from ds4mlx.layers.module import _compiled
from ds4mlx.metal import dispatch
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.errors import gpu_failure
from ds4mlx.metal.examples import random_matrix, random_rows
from ds4mlx.quant.matrix import FP8

F32 = mx.float32


def linear(ops, rows=1):
    return ops.linear(random_rows((rows, 64), F32), random_matrix(FP8, (8, 64)), F32)


def interrupt(*_):
    raise KeyboardInterrupt


def test_ctrl_c_in_a_check_leaves_checked_variants_checked_and_the_other_unchecked(mac, monkeypatch):
    ops, w, checks, fault_of = Ops(), random_matrix(FP8, (8, 64)), [], dispatch.fault_of
    product = _compiled(lambda x: ops.linear(x, w, x.dtype), ops)
    mx.eval(product(random_rows((1, 64), F32)))
    monkeypatch.setattr(dispatch, "fault_of", interrupt)
    with pytest.raises(KeyboardInterrupt):
        product(random_rows((2, 64), F32))
    monkeypatch.setattr(dispatch, "fault_of", lambda op, y, args: checks.append(len(y)) or fault_of(op, y, args))
    ops.dropped["another"] = "so that the function is traced again"
    for rows in 1, 2, 2:
        mx.eval(product(random_rows((rows, 64), F32)))
    assert checks == [2] and "linear" not in ops.dropped


def test_ctrl_c_in_a_trace_spoils_no_later_call(mac):
    calls = []

    def double(x):
        calls.append(x)
        return interrupt() if len(calls) == 2 else x * 2

    compiled = _compiled(double, Ops())
    with pytest.raises(KeyboardInterrupt):
        compiled(mx.ones(1))
    assert compiled(mx.ones(1)).item() == 2


@pytest.mark.parametrize("reason", ["interactivity", "memory", "timeout"])
def test_a_metal_failure_is_no_finding(mac, reason):
    ops = Ops()
    mac.kill_command_buffer(reason, kernel="linear")
    with pytest.raises(RuntimeError) as raised:
        linear(ops)
    assert gpu_failure(raised.value) and not ops.dropped
    mac.kill_command_buffer(reason, kernel="linear")
    with pytest.raises(RuntimeError):  # so the variant is still checked, and evaluated for that
        linear(ops)
    assert mx.allclose(linear(ops), linear(Ops("ops")), atol=1e-5) and not ops.dropped


def test_a_fault_on_any_rank_drops_the_kernel_on_all(mac):
    def gather(mine):
        return [mine, mine or "wrong on rank 1"]

    ops = Ops(gather=gather)
    linear(ops)
    assert ops.dropped == {"linear": "wrong on rank 1"}
