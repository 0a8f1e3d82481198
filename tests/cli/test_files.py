import io
from pathlib import Path

import pytest

from ds4mlx import InputError
from ds4mlx.cli.files import read_lines, read_text, typed_paths


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_ends_and_byte_order_marks_change_nothing(tmp_path, monkeypatch, mark, end):
    data = f"{mark}café{end}世界{end}".encode()
    (tmp_path / "a.txt").write_bytes(data)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read_text(tmp_path / "a.txt") == "café\n世界\n"
    assert list(read_lines()) == ["café", "世界"]


@pytest.mark.parametrize("data", [b"\x89PNG\r\n", b"a\0b", "café".encode("cp1252"), "cafe".encode("utf-16-le")])
def test_what_is_not_utf8_text_is_refused(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(InputError, match=r"a\.txt is not UTF-8 text.*Save it"):
        read_text(tmp_path / "a.txt")


def test_an_endless_file_is_refused_at_the_limit():
    with pytest.raises(InputError, match=r"too large: the limit is 1\.0 kB"):
        read_text("/dev/zero", limit=1000)


def test_a_folder_and_a_missing_file_are_named(tmp_path):
    with pytest.raises(InputError, match="Is a directory"):
        read_text(tmp_path)
    with pytest.raises(InputError, match=r"gone\.txt: No such file"):
        read_text(tmp_path / "gone.txt")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("my notes.md", ["my notes.md"]),
        (r"my\ notes.md", ["my notes.md"]),
        ("'my notes.md' b.py", ["my notes.md", "b.py"]),
        ("it's.md", ["it's.md"]),
        ("~/a.md", [Path.home() / "a.md"]),
        ("~$draft.md", ["~$draft.md"]),
    ],
)
def test_paths_as_typed_or_dragged(tmp_path, monkeypatch, typed, meant):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my notes.md").touch()
    assert typed_paths(typed) == [Path(name) for name in meant]
