"""Checks that are interrupted, checks during which Metal fails, and the checks of prefill's matmuls."""

import mlx.core as mx
import pytest

from ds4mlx.layers.module import _compiled
from ds4mlx.metal import dispatch, launch
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.errors import gpu_failure
from ds4mlx.metal.examples import RandomInputs, random_matrix, random_rows, random_slots
from ds4mlx.metal.op import close
from ds4mlx.metal.ops.grouped import expert_outputs
from ds4mlx.quant.matrix import FP4, FP8, ExpertStack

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


@pytest.fixture
def plain(monkeypatch):
    """Plain ops as on a GPU, where MLX's matmuls are checked."""
    monkeypatch.setattr(launch, "available", lambda: True)
    return Ops("ops")


def spoil(monkeypatch, name, least):
    """MLX's product gives zeros for its last row, from `least` rows on."""
    product = getattr(mx, name)

    def spoilt(x, *args, **options):
        y = product(x, *args, **options)
        if len(x) >= least:
            y[-1] = 0
        return y

    monkeypatch.setattr(mx, name, spoilt)


def test_a_dense_matmul_that_is_wrong_at_some_sizes_gives_way(plain, monkeypatch, caplog):
    expected = linear(Ops("metal"), 130)
    spoil(monkeypatch, "quantized_matmul", 128)
    linear(plain, 20)
    assert not plain.dropped
    for _ in range(2):
        assert mx.allclose(linear(plain, 130), expected, atol=1e-5)
    (notice,) = caplog.messages
    assert list(plain.dropped) == ["linear in prefill"] and "slower" in notice


@pytest.mark.parametrize("wrong", [False, True])
def test_sorted_experts_are_checked_against_a_steps(plain, monkeypatch, wrong):
    stack = ExpertStack(*(random_matrix(FP4, (16, 64, 64), seed) for seed in range(3)))
    x, slots = RandomInputs().heavy_tailed(100, 64, dtype=mx.bfloat16), random_slots(100, 2, 17) - 1
    expected = expert_outputs(x, slots, stack, 10.0)
    if wrong:
        spoil(monkeypatch, "gather_qmm", 100)
    assert close(plain.expert_outputs(x, slots, stack, 10.0, int((slots < 0).sum())), expected, (x,))
    assert list(plain.dropped) == (["expert_outputs in prefill"] if wrong else [])
