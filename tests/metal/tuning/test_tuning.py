"""Tuning: who wins, on which workloads, and what is kept between runs."""

import mlx.core as mx
import pytest

from ds4mlx.metal import launch
from ds4mlx.metal.errors import gpu_failure
from ds4mlx.metal.examples import random_matrix, random_rows, random_slots
from ds4mlx.metal.launch import LaunchOptions
from ds4mlx.metal.ops.experts import EXPERT_UP
from ds4mlx.metal.ops.matvec import LINEAR
from ds4mlx.metal.tuning import trials, tuner
from ds4mlx.quant.matrix import FP4, FP8, ExpertStack


@pytest.fixture
def benchmarks(monkeypatch, tmp_path):
    """The results of each benchmark that runs."""
    held, benchmark = [], tuner.benchmark
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuner, "LEAST_BYTES", 0)
    monkeypatch.setattr(trials, "_MOST_TRIALS", 2)
    monkeypatch.setattr(tuner, "benchmark", lambda *args: held.append(benchmark(*args)) or held[-1])
    return held


def tune(*row_counts, seconds=60):
    choices = {}
    autotuner = tuner.Tuner(choices, seconds)
    for rows in row_counts:
        autotuner.tune(LINEAR, (random_rows((rows, 256), mx.bfloat16), random_matrix(FP8, (32, 256)), mx.bfloat16))
    return choices


def test_the_fastest_wins_unless_its_gain_is_noise():
    options = LaunchOptions("job", dict.fromkeys(["default", "other"]), 0)
    assert tuner.winner(options, {"default": 4, "other": 3}) == "other"
    assert tuner.winner(options, {"default": 4, "other": 3.95}) == tuner.winner(options, {}) == "default"


def test_a_job_is_tuned_once_for_each_setting(gpu, benchmarks, monkeypatch):
    assert tune(1) == tune(1) and len(benchmarks) == 1 and len(benchmarks[0]) > 1
    tuner.Records().path.write_text('{"version": 2, "jobs": [')
    tune(1)
    monkeypatch.setattr(mx, "__version__", "a later MLX")
    tune(1)
    assert len(benchmarks) == 3


def test_row_counts_of_one_class_share_a_benchmark(gpu, benchmarks):
    assert len(tune(8, 7, 1)) == len(benchmarks) == 2


def test_no_benchmark_starts_past_the_budget(gpu, benchmarks):
    assert len(tune(1, 8, seconds=1e-9)) == len(benchmarks) == 1
    assert len(tune(1, 8, seconds=1e-9)) == len(benchmarks) == 2


def test_a_layout_that_changes_a_bit_cannot_win(gpu, benchmarks, monkeypatch):
    def reordered(plan):
        header, body = assemble(plan)
        if plan.constants["DEPTH"] == 1:
            header = header.replace("(int i = 0; i < 8; i++)", "(int i = 7; i >= 0; i--)")
        return header, body

    assemble = launch.assemble
    tune(1)
    tuner.Records().path.unlink()
    monkeypatch.setattr(launch, "assemble", reordered)
    tune(1)
    assert set(benchmarks[0]) - set(benchmarks[1]) == {"8x1x2"}


@pytest.mark.parametrize("reason", ["interactivity", "memory", "timeout"])
def test_a_failure_of_the_gpu_is_not_recorded(mac, benchmarks, reason):
    mac.kill_command_buffer(reason, kernel="linear")
    with pytest.raises(RuntimeError) as raised:
        tune(1)
    assert gpu_failure(raised.value) and not tuner.Records().read()


def test_experts_are_timed_with_and_without_sharing():
    w = random_matrix(FP4, (384, 8, 32))
    args = random_rows((8, 32), mx.bfloat16), random_slots(8, 6, 6), ExpertStack(w, w, w), 1.0
    shared, distinct = (
        [set(trial[1].flatten().tolist()) for trial in kind]
        for kind in trials.workloads(EXPERT_UP, args, trials.PAST_CACHE // 3 + 1)
    )
    assert all(len(slots) <= 24 for slots in shared) and len(set.union(*shared)) > 48
    assert len(set.union(*distinct)) == 3 * 48
