import json

import pytest

from ds4mlx.cli import main


def test_a_dry_run_then_the_demo_converted_and_a_rerun(tmp_path, capsys):
    out = tmp_path / "my [red]model"
    command = ["convert", "demo", str(out), "--recipe", "q8"]
    assert main([*command, "--dry-run"]) == 0 and not out.exists()
    assert "It needs" in capsys.readouterr().out
    assert main(command) == 0 and f"ds4mlx chat '{out}'" in capsys.readouterr().out
    assert main(["generate", str(out), "-p", "What is ds4mlx?", "--temperature", "0", "--no-think", "-q"]) == 0
    assert "DeepSeek-V4.1-Flash" in capsys.readouterr().out
    assert main([*command, "--json"]) == 0 and json.loads(capsys.readouterr().out)["shards_to_write"] == 0


def test_a_calibration_text_is_the_same_however_it_was_saved(small, tmp_path, capsys):
    command = ["convert", str(small), str(tmp_path / "out"), "--recipe", "q3", "--calibrate", str(tmp_path / "text")]
    (tmp_path / "text").write_bytes("Two lines,\nand café.\n".encode())
    assert main(command) == 0
    (tmp_path / "text").write_bytes("Two lines,\r\nand café.\r\n".encode("utf-8-sig"))
    assert main(command) == 0 and "has all its shards already" in capsys.readouterr().out
    (tmp_path / "text").write_bytes(b"Another.")
    assert main(command) == 1 and "differs in calibration" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names", ["--hf-path demo --mlx-path OUT", "demo --mlx-path OUT", "OUT --hf-path demo", "demo -y OUT"]
)
def test_mlx_lms_flags_and_a_recipe_in_capitals(names, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["convert", *names.split(), "--recipe", "Q8", "--dry-run", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["recipe"]["name"], report["out"]) == ("q8", "OUT")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("demo OUT --recipe FP4", "4 bits already"),
        ("demo OUT --recipe q5", "native, q8, q3, q2"),
        ("demo", "once each"),
        ("demo OUT --mlx-path OTHER", "once each"),
    ],
)
def test_what_is_refused_is_explained(arguments, words, capsys):
    assert main(["convert", *arguments.split(), "--dry-run"]) == 1
    assert words in capsys.readouterr().err
