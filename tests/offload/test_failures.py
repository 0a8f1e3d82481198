"""A GPU that fails, and an engine that is never closed, leave nothing behind in the expert cache."""

import gc
import threading

import pytest

import ds4mlx
from ds4mlx.offload.slots import Slots

PROMPT = list(range(3, 23))


@pytest.mark.mac(dry=True)
def test_memory_that_runs_out_under_streamed_experts_costs_one_reply_and_not_the_engine(mac, small, monkeypatch):
    """The work that would have read the slots is left unevaluated, and fails again when the cache waits for it."""
    pin = Slots.pin

    def run_out(*arguments):
        mac.refuse_memory(min_bytes=100, times=None)
        pin(*arguments)

    with ds4mlx.load(small, kernels="metal", expert_slots=4, remember_experts=False) as engine:
        with monkeypatch.context() as patch, pytest.raises(ds4mlx.ResourceError, match="--memory"):
            patch.setattr(Slots, "pin", run_out)
            ds4mlx.generate(engine, PROMPT, max_tokens=2)
        mac.clear_faults()
        assert engine.status.failure is None
        assert ds4mlx.generate(engine, PROMPT, max_tokens=2).token_ids


def test_an_engine_that_is_dropped_ends_its_readers(small):
    before = set(threading.enumerate())
    engine = ds4mlx.load(small, expert_slots=4, remember_experts=False)
    ds4mlx.generate(engine, PROMPT, max_tokens=2)
    threads = {thread.name: thread for thread in set(threading.enumerate()) - before}
    assert "ds4mlx-experts" in threads
    del engine
    gc.collect()
    threads["ds4mlx-engine"].join(30)
    assert "ds4mlx-experts" not in {thread.name for thread in set(threading.enumerate()) - before}
