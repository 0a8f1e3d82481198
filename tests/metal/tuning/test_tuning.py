"""Tuning: who wins, and what is kept between runs."""

import mlx.core as mx
import pytest

from ds4mlx.metal import launch
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.examples import random_matrix, random_rows
from ds4mlx.metal.launch import BY_ROW, NATIVE
from ds4mlx.metal.op import close
from ds4mlx.metal.ops.matvec import linear
from ds4mlx.metal.tuning import records, trials, tuner
from ds4mlx.metal.tuning.benchmark import Timing, winner
from ds4mlx.quant.matrix import FP8


def test_the_fastest_independent_candidate_wins_unless_inexact():
    timings = {
        "default": Timing((4, 8), True),
        "faster": Timing((3, 7), True),
        "wrong": Timing(fault="differs"),
        NATIVE: Timing((2, 3), False),
        BY_ROW: Timing((2, 12), True),
    }
    assert (winner(timings, exact=True), winner(timings, exact=False)) == ("faster", NATIVE)
    assert winner(timings | {"faster": Timing((3.95, 7.9), True)} | {BY_ROW: Timing((9, 9), True)}, True) == "default"


@pytest.fixture
def benchmarks(gpu, monkeypatch, tmp_path):
    held, benchmark = [], tuner.benchmark
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(launch, "available", lambda: True)
    monkeypatch.setattr(tuner, "LEAST_BYTES", 0)
    monkeypatch.setattr(trials, "_MOST_TRIALS", 2)
    monkeypatch.setattr(tuner, "benchmark", lambda *args: held.append(benchmark(*args)) or held[-1])
    return held


def test_a_job_is_tuned_once_for_each_setting(benchmarks, monkeypatch):
    x, w = random_rows((1, 256), mx.bfloat16), random_matrix(FP8, (32, 256), tiled=True)

    def run():
        ops = Ops()
        assert close(ops.linear(x, w, x.dtype), linear(x, w, x.dtype), (x,)) and not ops.dropped
        return ops.choices

    assert run() == run() and len(benchmarks) == 1
    assert all(entry.independent and entry.seconds for name, entry in benchmarks[0].items() if name != NATIVE)
    records.Records().path.write_text('{"version": 1, "jobs": [')
    run()
    monkeypatch.setattr(records.platform, "platform", lambda: "a later macOS")
    run()
    assert len(benchmarks) == 3
