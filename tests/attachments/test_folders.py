"""A folder or a pattern gives the files that a person would mean."""

import re

import pytest

from ds4mlx import InputError
from ds4mlx.attachments import read_attachment, sources, user_content
from tests.images.pictures import A

FILES = {
    ".git/info/exclude": "scratch.py",
    ".gitignore": "\ufeffbuild/\r\n/config/local.toml\r\n*.log\r\n!\r\nvenv",
    ".env": "KEY=1",
    "main.py": "print()",
    "scratch.py": "print()",
    "run.log": "started",
    "build/out.py": "print()",
    "venv/lib/site.py": "print()",
    "node_modules/a.js": "a()",
    "config/local.toml": "key = 1",
    "config/shared.toml": "port = 1",
    "src/.gitignore": "!kept.log\ngenerated.py",
    "src/generated.py": "print()",
    "src/kept.log": "started",
    "src/other.log": "started",
    "src/empty.py": "",
}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for name, text in FILES.items():
        (file := tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (tmp_path / "repo/logo.png").write_bytes(A)
    (tmp_path / "secret").write_text("KEY=2")
    (tmp_path / "repo/link.txt").symlink_to(tmp_path / "secret")
    monkeypatch.chdir(tmp_path / "repo")


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (".", ["repo/config/shared.toml", "repo/main.py", "repo/src/kept.log"]),
        ("src", ["src/kept.log"]),
        ("config/", ["config/shared.toml"]),
        ("build", ["build/out.py"]),
        ("**/s*.py", ["scratch.py"]),
        ("*.log", ["run.log"]),
        ("config/local.toml", ["local.toml"]),
    ],
)
def test_what_git_ignores_is_left_out_unless_it_is_named(repository, source, names):
    assert re.findall("^File: (.*)", user_content("", [read_attachment(source)]), re.MULTILINE) == names


def test_what_cannot_be_read_is_named_and_images_come_by_a_pattern(repository):
    assert read_attachment(".").notice.endswith("not text: repo/logo.png, repo/src/empty.py.")
    assert read_attachment("*.png").has_images
    with pytest.raises(InputError, match="no text files"):
        read_attachment("*.rs")


def test_too_many_files_are_refused(repository, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILES", 2)
    with pytest.raises(InputError, match="more than 2 files"):
        read_attachment(".")
