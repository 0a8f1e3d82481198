"""`ds4mlx doctor`, where there is no Metal or on the simulator. tests/mac has it on a virtual Mac."""

import json

import pytest

import ds4mlx
from ds4mlx.cli import main
from ds4mlx.metal import launch
from ds4mlx.tools.doctor import kernels, model, speed


def report(capsys, *arguments, status=0):
    assert main(["doctor", *map(str, arguments), "--json"]) == status
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def test_without_metal_only_the_demo_is_checked(capsys, monkeypatch):
    monkeypatch.setattr(kernels, "can_run_kernels", lambda: False)
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert "answers without kernels" in printed
    assert "no kernel was checked" in printed


def test_a_model_that_is_missing_or_a_context_that_is_too_short_is_refused(capsys, tmp_path):
    assert main(["doctor", str(tmp_path / "absent")]) == 1
    assert "absent" in capsys.readouterr().err
    assert main(["doctor", "demo", "--context", "100"]) == 1
    assert "at least 256" in capsys.readouterr().err


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "inf", "long"])
def test_a_soak_needs_a_number_of_minutes(capsys, minutes):
    with pytest.raises(SystemExit):
        main(["doctor", f"--soak={minutes}"])
    assert "invalid minutes value" in capsys.readouterr().err


@pytest.mark.slow
def test_random_weights_agree_with_themselves_but_cannot_answer(small, capsys, monkeypatch):
    monkeypatch.setattr(model, "REPLY_TOKENS", 8)
    monkeypatch.setattr(speed, "DECODED_TOKENS", 4)
    monkeypatch.setattr("ds4mlx.tools.disks.SAMPLE_BYTES", 1000)
    monkeypatch.setattr(speed, "IDLE_SECONDS", 0)
    found, _ = report(
        capsys, small, "--context", 256, "--expert-slots", 6, "--max-sequences", 2, "--soak", 0.0001, status=1
    )
    passed = {check["name"] for check in found["checks"] if check["status"] in ("ok", "warning")}
    failed = {check["name"] for check in found["checks"] if check["status"] == "failed"}
    assert passed >= {
        "disk",
        "drafted = plain",
        "batched = alone",
        "chunked = stepwise",
        "decode after prefill",
        "soak memory",
    }
    assert failed - {"drafter"} == {"retrieval", "image", "soak 1", "soak 2", "soak 3"}
    assert all("beside 0" not in check["detail"] for check in found["checks"])
    assert not found["healthy"]
    assert small.name not in json.dumps(found)


def test_a_damaged_weight_file_is_named(small, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(model, "check_model", lambda *_: [])
    assert report(capsys, small)[0]["checks"][0]["status"] == "skipped"
    folder = tmp_path / "converted"
    ds4mlx.convert(small, folder)
    assert report(capsys, folder)[0]["checks"][0]["status"] == "ok"
    shard = max(folder.glob("*.safetensors"))
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    (check,) = report(capsys, folder, status=1)[0]["checks"]
    assert shard.name in check["detail"] and "pull --verify" in check["detail"]


@pytest.mark.slow
def test_the_one_kernel_that_is_wrong_is_named(gpu, capsys, monkeypatch):
    read = launch._read
    monkeypatch.setattr(
        launch, "_read", lambda name: read(name).replace("SCALE", "2 * SCALE" if "route" in name else "SCALE")
    )
    found, _ = report(capsys, "--sizes", "demo", status=1)
    failed = [kernel["kernel"] for kernel in found["kernels"] if kernel["fault"] or not kernel["independent"]]
    assert failed == ["route"]
    assert len(found["kernels"]) > 12
