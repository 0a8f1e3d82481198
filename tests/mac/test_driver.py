"""What ds4mlx must not do to macOS's GPU driver: change the wired set at each request, retry killed work, or fork."""

import sys
import traceback

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.engine import machine
from ds4mlx.engine.executor import Executor
from ds4mlx.engine.memory.plan import SHORT_PROMPT_TOKENS
from ds4mlx.metal.errors import CommandBufferKilled, GPUBanned

MIB = 1 << 20


def filled(nbytes):
    array = mx.arange(nbytes // 4, dtype=mx.int32)
    mx.eval(array)
    mx.synchronize()
    return array


def churn(mac):
    """How many buffers join or leave the wired set while temporaries of many sizes come and go."""
    before = mac.counts
    for power in range(8, 26):
        filled(1 << power)
    mx.clear_cache()
    return (mac.counts - before).wiring_changes


@pytest.mark.parametrize("small_arrays", [0, 100])
def test_freezing_keeps_every_weight_wired_and_admits_nothing_more(mac, small_arrays):
    with machine.wired():
        weights = [filled(256 * MIB), *(filled(300) for _ in range(small_arrays))]
        assert churn(mac)
        machine.freeze_wired()
        assert mac.wired_bytes >= sum(array.nbytes for array in weights)
        assert churn(mac) == 0
    assert mac.wired_bytes == 0


def test_weights_stay_wired_and_frozen_until_the_last_engine_closes(mac):
    first = machine.wired()
    first.__enter__()
    weights = [filled(256 * MIB)]
    machine.freeze_wired()
    with machine.wired():
        weights.append(filled(512 * MIB))
        machine.freeze_wired()
        assert mac.wired_bytes >= 768 * MIB
        del weights[0]
        first.__exit__(None, None, None)
        assert 512 * MIB <= mac.wired_bytes < 768 * MIB and churn(mac) == 0
    assert mac.wired_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("streamed", marks=pytest.mark.mac("64GB", dry=True)),
        pytest.param("resident", marks=pytest.mark.mac("512GB", dry=True)),
    ],
)
def test_requests_at_the_released_size_change_nothing_in_the_wired_set(hollow, mac, mode):
    with ds4mlx.load(hollow, kernels="metal", remember_experts=False) as engine:
        assert engine.plan.mode == mode
        weights = sum(engine.plan.items[part] for part in ("dense", "experts", "drafter"))
        assert mac.wired_bytes == pytest.approx(weights, rel=0.01)
        before = mac.counts
        long_prompt = list(range(20, 40 + SHORT_PROMPT_TOKENS))  # which takes the expert cache's borrowed slots back
        ds4mlx.generate_batch(engine, [long_prompt, [5, 6, 7]], max_tokens=2, draft=False)
        ds4mlx.generate(engine, [8, 9], max_tokens=2, draft=True)
        work = mac.counts - before
        assert work.new_buffers > 100 and work.wiring_changes == 0
    assert mac.wired_bytes == 0


@pytest.mark.mac(dry=True)
def test_nothing_is_wired_on_request(mac, small):
    with ds4mlx.load(small, kernels="metal", wire=False) as engine:
        ds4mlx.generate(engine, [5, 6], max_tokens=2)
    assert mac.counts.wiring_changes == 0


@pytest.mark.mac(dry=True)
@pytest.mark.parametrize("length", [20, 600])
def test_a_prompt_whose_work_is_always_killed_is_submitted_twice_at_most(mac, small, monkeypatch, length):
    submissions = []
    forward = Executor.forward
    monkeypatch.setattr(Executor, "forward", lambda *arguments: submissions.append(1) or forward(*arguments))
    with ds4mlx.load(small, kernels="metal") as engine:
        mac.kill_command_buffer("timeout", times=None)
        with pytest.raises(CommandBufferKilled):
            ds4mlx.generate(engine, [5] * length, max_tokens=2)
        assert len(submissions) == 2 and engine.status.failure is None


@pytest.mark.mac(dry=True)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_ban_ends_the_engine_and_closing_it_still_unwires(mac, small, phase):
    with ds4mlx.load(small, kernels="metal") as engine:
        mac.ban()
        with pytest.raises(GPUBanned):
            ds4mlx.generate(engine, [5] * (20 if phase == "prefill" else 1), max_tokens=2, draft=False)
        assert isinstance(engine.status.failure, GPUBanned)
        before = mac.counts
        with pytest.raises(GPUBanned):
            ds4mlx.generate(engine, [5, 6], max_tokens=2)
        assert (mac.counts - before).launches == 0
    assert mac.wired_bytes == 0


@pytest.mark.slow
@pytest.mark.mac(dry=True)
def test_a_default_load_forks_nothing(mac, small, warms_up):
    """The virtual Mac refuses a fork. Python's audit events show the same without relying on its patches."""
    events = []
    watching = [True]

    def audit(event, arguments):
        if watching and event in ("os.fork", "os.forkpty", "os.posix_spawn", "subprocess.Popen"):
            modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None)]
            if not any(module.startswith("tests.support.mslsim") for module in modules):  # which runs a compiler
                events.append(event)

    sys.addaudithook(audit)
    try:
        ds4mlx.load(small).close()
    finally:
        watching.clear()  # a hook cannot be removed
    assert events == ["subprocess.Popen", "os.posix_spawn"]  # caffeinate


def test_a_gpu_that_is_not_metal_is_not_taken_for_a_mac(small, monkeypatch):
    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "NVIDIA H100", "total_memory": 80 << 30})
    monkeypatch.setattr(mx, "compile", lambda function, **_: function)  # the CPU would run g++ for each trace
    with ds4mlx.load(small) as engine:
        assert not engine.plan.budget.gpu
        assert ds4mlx.generate(engine, [5, 6], max_tokens=2).token_ids
