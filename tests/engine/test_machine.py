"""What happens only on a GPU, reached here by standing in for one."""

from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.engine import loading, machine
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.layers.module import _compiled


def test_memory_stays_wired_until_the_last_engine_closes(monkeypatch):
    limits = [0]
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 99})
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: limits.append(limit) or limits[-2])
    wired = machine._Shared(machine.wired._setting.__wrapped__)  # apart from other tests' engines
    first, second = ExitStack(), ExitStack()
    first.enter_context(wired())
    second.enter_context(wired())
    first.close()
    assert limits == [0, 99]
    second.close()
    assert limits == [0, 99, 0]


def test_a_trace_runs_without_python_and_made_again_after_a_drop():
    calls, ops = [], SimpleNamespace(dropped={})
    replay = _compiled(lambda x: calls.append(len(x)) or mx.cumsum(x), ops)
    assert [replay(mx.array([1, n])).tolist() for n in range(3)] == [[1, 1], [1, 2], [1, 3]]
    assert calls == [2, 2]  # once for the self-checks, and once to be traced
    ops.dropped["route"] = "wrong"
    for rows in 2, 2, 9, 9:
        replay(mx.ones(rows, mx.int32))
    assert calls == [2, 2, 2, 9, 9]


@pytest.mark.parametrize("slots", [None, 8])
def test_rehearsing_meets_every_step_and_changes_no_reply(small, monkeypatch, slots):
    def reply(**options):
        with ds4mlx.load(small, expert_slots=slots, **options) as engine:
            return ds4mlx.generate(engine, [5, 6], seed=0, max_tokens=4).token_ids

    class Tuned(loading.Ops):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.kernels = "auto"

    expected, stages, budget = reply(), [], replace(Budget.here(), gpu=True)
    monkeypatch.setattr(Budget, "here", lambda _: budget)
    monkeypatch.setattr(loading, "Ops", Tuned)
    monkeypatch.setattr(loading, "_WORTH_WARMING_UP", 0)
    assert reply(progress=lambda stage, *_: stages.append(stage)) == expected
    assert stages.count("Preparing kernels") == 1 + 8
