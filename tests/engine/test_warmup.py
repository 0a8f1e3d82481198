"""After `load` on a Mac, no reply builds, checks or tunes a kernel."""

from contextlib import contextmanager

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.engine.runner import Segment
from ds4mlx.engine.warmup import STAGE, _check_row_counts, warm_up
from ds4mlx.metal import dispatch, launch
from ds4mlx.metal.selfcheck import Call
from ds4mlx.metal.tuning.tuner import Tuner
from tests.metal.test_kernels import CONFIGS
from tests.support.costs.traced import cache_at

pytestmark = pytest.mark.usefixtures("warms_up")
slow = pytest.mark.slow
SETTINGS = [
    {"temperature": 0, "draft": True},
    {"seed": 0, "draft": True, "top_k": 5, "top_p": 0.8, "min_p": 0.05, "presence_penalty": 0.5},
    {"seed": 0, "draft": False},
]


@pytest.fixture
def decisions(monkeypatch):
    """Every check and every tuning, each passed at once, so that a dry Mac's zeros drop nothing."""
    made = []
    monkeypatch.setattr(dispatch, "fault_of", lambda op, *_: made.append(op.name))
    monkeypatch.setattr(Tuner, "tune", lambda _, op, args: made.append(op.name))
    return made


def steps_of_every_batch_size(executor):
    runner = executor.runner
    for sequences in range(2, 9):
        caches = [cache_at(runner, 300 * (n % 2) + 3 + sequences // 6 * n) for n in range(sequences)]
        mx.eval(runner.step([Segment(cache, [5]) for cache in caches]), [cache.arrays for cache in caches])


@slow
@pytest.mark.mac(dry=True)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (None, {}),
        (None, {"expert_slots": 10, "dtype": "float32"}),
        ("v4_tiny", {}),
    ],
    ids=["demo", "streamed", "v4"],
)
def test_no_reply_builds_a_kernel(request, mac, decisions, model, options):
    reports = []
    source = model and request.getfixturevalue(model)
    with ds4mlx.load(source, progress=lambda *report: reports.append(report), **options) as engine:
        builds, decided = mac.counts.builds, len(decisions)
        for length in [*range(1, 19), 33, 67, 135, 263, 600]:
            prompt = [3 + (length + 7 * i) % 200 for i in range(length)]
            ds4mlx.generate(engine, prompt, max_tokens=3 + length % 5, **SETTINGS[length % 3])
        engine.apply(steps_of_every_batch_size)
        assert mac.built[builds:] == [] and decisions[decided:] == [] and builds > 50
    done = [report[1] / report[2] for report in reports if report[0] == STAGE]
    assert done == sorted(done) and len(set(done)) > 20 and done[-1] == 1


@slow
def test_no_good_kernel_is_dropped_and_no_reply_changes(mac, monkeypatch):
    def reply():
        with ds4mlx.load() as engine:
            tokens = ds4mlx.generate(engine, range(5, 25), seed=0, max_tokens=4).token_ids
            assert not engine._executor.runner.model.ops.dropped
            return tokens

    warmed = reply()
    monkeypatch.setattr("ds4mlx.engine.loading.warm_up", lambda *_: None)
    assert warmed == reply()


@pytest.mark.parametrize("name", ["hc_read", pytest.param("linear", marks=slow)])
def test_a_kernel_whose_bits_depend_on_the_row_count_is_dropped(mac, monkeypatch, name):
    """With three rows, the planted fault changes the last bit of a float32 sum, which no reference can notice."""

    def faulty(launch):
        header, body = assemble(launch)
        if next(iter(launch.outputs.values()))[0][0] == 3:
            header = header.replace("parts[i];", "parts[i] * 1.0000002f;").replace("float4(0.0f)", "float4(1e-7f)")
        return header, body

    assemble = launch.assemble
    ops = dispatch.Ops()
    op = next(op for op in ops.all if op.name == name)
    call = Call(op, next(op.examples(CONFIGS["v41-tiny"], 8, mx.float32)))
    _check_row_counts(ops, call)
    assert not ops.dropped
    monkeypatch.setattr(launch, "assemble", faulty)
    _check_row_counts(ops, call)
    assert ops.dropped == {name: "a row's result depends on the number of rows"}


@slow
@pytest.mark.mac(dry=True)
def test_ranks_meet_on_the_host_between_tuning_and_any_collective(mac, decisions, monkeypatch):
    class Ranks:
        collective = staticmethod(contextmanager(lambda: (yield)))

        def gather(self, _):
            decisions.append("barrier")

    monkeypatch.setattr("ds4mlx.engine.loading.warm_up", lambda *_: None)
    with ds4mlx.load() as engine:
        runner = engine._executor.runner
        for name in "step", "draft":
            run = getattr(type(runner), name)
            monkeypatch.setattr(
                type(runner), name, lambda *args, run=run: decisions.append("collectives") or run(*args)
            )
        warm_up(runner, runner.model.ops, ranks=Ranks())
        mx.synchronize()
    stretches = [set(part.split("|")) - {""} for part in "|".join(decisions).split("barrier")]
    assert sum("collectives" in stretch for stretch in stretches) > 8 and any("expert_up" in s for s in stretches)
    assert all(stretch == {"collectives"} for stretch in stretches if "collectives" in stretch)
