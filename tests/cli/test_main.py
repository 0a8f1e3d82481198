import subprocess
import sys

import pytest

from ds4mlx.cli import COMMANDS

SLOW_TO_IMPORT = {"mlx", "numpy", "rich", "prompt_toolkit", "huggingface_hub", "tokenizers", "starlette", "uvicorn"}


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=["ds4mlx", *COMMANDS])
def test_help_imports_nothing_slow(command):
    line = [sys.executable, "-X", "importtime", "-m", "ds4mlx", *command, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert result.stdout.startswith("usage: ds4mlx") and "argparse" in imported
    assert not imported & SLOW_TO_IMPORT


def test_no_command_shows_the_first_steps(run):
    result = run()
    assert result.status == 0 and "ds4mlx chat" in result.out


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("chta", "Did you mean chat?"),
        ("run v4.1", "Did you mean chat?"),
        ("Server", "Did you mean serve?"),
        ("xyz", "`ds4mlx --help` lists them"),
        ("chat --temprature=0", "Did you mean --temperature?"),
        ("generate Why is it blue", "Put text in quotes"),
        ("chat --effort hard", "low, high, max"),
        ("chat --context 0,5m", "context must be a whole number"),
        ("generate --temperature -1", "temperature must be a number from 0 up"),
    ],
)
def test_a_slip_gets_a_suggestion(run, capsys, line, advice):
    with pytest.raises(SystemExit, match="2"):
        run(*line.split())
    assert advice in capsys.readouterr().err
