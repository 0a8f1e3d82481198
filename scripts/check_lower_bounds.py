"""Check that the dependencies' lower bounds are true: install exactly those versions, and run the chat on them.

    python scripts/check_lower_bounds.py [FOLDER]

FOLDER keeps the environment for the next run. pip fails if a bound is no release, or if two bounds conflict.
"""

import argparse
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TEST_TOOLS = ("pytest", "pexpect", "pyte")
TESTS = (
    "tests/cli/commands/chat/test_terminal.py",
    "tests/cli/commands/chat/test_markdown.py",
    "tests/cli/commands/test_generate.py",
    "tests/cli/test_remote.py",
    "tests/hub/test_transfer.py",
    "tests/images/test_decoding.py",
)
"""The chat, and a use of each library that the chat does not reach."""


def lowest_versions() -> list[str]:
    """The project's requirements, each pinned to its lower bound."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = []
    for requirement in requirements:
        versions, semicolon, marker = requirement.partition(";")
        if ">=" not in versions:
            sys.exit(f"{requirement} has no lower bound.")
        pins.append(versions.replace(">=", "==") + semicolon + marker)
    return pins


def check(folder: Path) -> int:
    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--editable", ROOT]
    steps = [*install, *lowest_versions(), *TEST_TOOLS], [python, "-m", "pytest", "--quiet", *TESTS]
    for step in steps:
        if status := subprocess.run(step, cwd=ROOT).returncode:
            return status
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(check((parser.parse_args().folder or Path(scratch)).absolute()))
