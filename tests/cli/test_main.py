import subprocess
import sys
from unittest.mock import Mock

import pytest

from ds4mlx.cli import COMMANDS, build_parser

SLOW_TO_IMPORT = {"mlx", "numpy", "rich", "prompt_toolkit", "huggingface_hub", "tokenizers", "starlette", "uvicorn"}


def test_help_imports_nothing_slow():
    program = """
import contextlib, sys, ds4mlx.cli
for command in [], *([name] for name in ds4mlx.cli.COMMANDS):
    with contextlib.suppress(SystemExit):
        ds4mlx.cli.main([*command, "--help"])
print(*sys.modules, file=sys.stderr)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    imported = set(result.stderr.split())
    assert result.stdout.count("usage: ds4mlx") == len(COMMANDS) + 1 and "argparse" in imported
    assert not imported & SLOW_TO_IMPORT


def test_a_failure_of_the_gpu_is_an_error_with_a_remedy(run, monkeypatch):
    monkeypatch.setattr("ds4mlx.load", Mock(side_effect=RuntimeError("[metal::malloc] Resource limit exceeded.")))
    result = run("generate", "demo", "-p", "Hello")
    assert result.status == 1 and "error: The GPU ran out of memory" in result.err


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


@pytest.mark.parametrize(
    ("flags", "think"), [("--think low demo", 50), ("demo --think 80", 80), ("--think demo", True)]
)
def test_think_takes_an_effort_as_the_chat_and_the_settings_do(flags, think):
    args = build_parser(["chat"]).parse_args(["chat", *flags.split()])
    assert (args.think, args.model) == (think, "demo")


@pytest.mark.parametrize("word", [__file__, "dmeo", "What is this?"])
def test_what_is_no_model_is_told_what_one_is(run, word):
    result = run("chat", word)
    assert result.status == 1 and "A model is a folder, v4.1" in result.err and "/read" in result.err
