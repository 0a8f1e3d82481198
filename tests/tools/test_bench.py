"""`ds4mlx bench`."""

import json

import pytest

import ds4mlx
from ds4mlx import hub
from ds4mlx.cli import main
from ds4mlx.engine.loading import load_random
from ds4mlx.options import LoadOptions
from ds4mlx.tools import bench


@pytest.fixture(autouse=True)
def less_work(monkeypatch):
    monkeypatch.setattr(bench, "_BANDWIDTH_SAMPLE", 1000)
    monkeypatch.setattr(bench, "SHORT_TURNS", (3, 10))


def report(capsys, *arguments, status=0):
    assert main([*map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_a_model_by_context(capsys):
    results = report(capsys, "bench", "demo", "--contexts", "40,20", "--tokens", "6", "--expert-slots", "8")["results"]
    assert [result["context"] for result in results] == [20, 40]
    assert all(result[key] > 0 for result in results for key in result if key != "drafts_kept")


def test_a_short_turn_prefills_only_its_new_tokens(monkeypatch):
    monkeypatch.setattr(bench, "SHORT_TURNS", (4, 11, 200))
    with ds4mlx.load(context=64) as engine:
        benchmark = bench.Benchmark(engine, "Hello there. ")
        for turn, length in zip(benchmark.short_turns(20), (4, 11), strict=True):
            stats = benchmark._sessions[0].stats
            assert turn.tokens == length and stats.prompt_tokens - stats.cached_tokens <= length + 1


@pytest.mark.slow
def test_replies_in_parallel(capsys):
    found = report(capsys, "bench", "demo", "--contexts", "12", "--tokens", "3", "--parallel", "3,1")["parallel"]
    assert [row["sequences"] for row in found] == [1, 3]
    assert found[1]["total"] == pytest.approx(3 * found[1]["each"])
    assert main(["bench", "demo", "--contexts", "12", "--tokens", "3", "--parallel", "9"]) == 1


@pytest.mark.slow
def test_streamed_experts_add_the_disks_and_a_conversation(capsys, small, scratch_copy):
    options = "--contexts", "10", "--tokens", "2", "--expert-slots", "4", "--mirror", scratch_copy
    found = report(capsys, "bench", small, *options)
    assert found["disk"]["one_miss"] > 0 and list(found["disk"]["shares"]) == [str(small), str(scratch_copy)]
    assert len(found["conversation"]) == 4
    assert all(turn["bytes_read"] and 0 < turn["waiting_share"] < 1 for turn in found["conversation"])


@pytest.mark.slow
def test_random_weights(capsys, monkeypatch):
    assert bench.FEW_LAYERS.hidden_size == 5120
    monkeypatch.setattr(bench, "FEW_LAYERS", hub.catalog(hub.ModelRef("demo")).config)
    assert main(["bench", "--contexts", "12,30", "--tokens", "3"]) == 0
    lines = capsys.readouterr().out.splitlines()[-7:]
    assert [line.split()[0] for line in lines if line] == ["context", "12", "30", "new", "3", "10"]


@pytest.mark.mac(dry=True)
def test_random_weights_are_timed_with_tuned_kernels(mac, monkeypatch):
    warmed = []
    monkeypatch.setattr("ds4mlx.engine.loading.warm_up", lambda runner, *_: warmed.append(runner.config))
    config = hub.catalog(hub.ModelRef("demo")).config
    load_random(config, LoadOptions()).close()
    assert warmed == [config]


@pytest.mark.parametrize("arguments", [["--memory", "9GB"], ["demo", "--contexts", "9M"], ["demo", "--tokens", "0"]])
def test_what_cannot_be_measured_is_refused(capsys, arguments):
    assert main(["bench", *arguments]) == 1 and "ds4mlx: error" in capsys.readouterr().err
