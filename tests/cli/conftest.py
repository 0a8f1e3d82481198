import io
from types import SimpleNamespace

import pytest

from ds4mlx.cli import main
from tests.cli.scripted import ScriptedLoader


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Commands remember things, so each test starts as a new user."""
    folder = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(folder / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    return folder


@pytest.fixture
def scripted(v41_tiny, monkeypatch):
    loader = ScriptedLoader(v41_tiny)
    monkeypatch.setattr("ds4mlx.load", loader.load)
    yield loader
    loader.close()


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command line in this process, with `stdin` piped in."""

    def run(*arguments, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
