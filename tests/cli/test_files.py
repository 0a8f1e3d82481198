import io
import shlex
from pathlib import Path

import pytest

from ds4mlx import InputError
from ds4mlx.cli.files import prompt_content, read_lines, read_text, take_dragged, typed_paths
from tests.attachments.documents import pdf
from tests.images.pictures import A, part


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_ends_and_byte_order_marks_change_nothing(tmp_path, monkeypatch, mark, end):
    data = f"{mark}café{end}世界{end}".encode()
    (tmp_path / "a.txt").write_bytes(data)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read_text(tmp_path / "a.txt") == "café\n世界\n"
    assert list(read_lines()) == ["café", "世界"]


@pytest.mark.parametrize("data", [A, b"a\0b", "cafe".encode("utf-16-le")])
def test_what_is_not_text_is_refused(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(InputError, match=r"a\.txt cannot be read: it is not text.*Save it"):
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


def fenced(name, text):
    return f"File: {name}\n```\n{text}\n```\n\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {"a.py": b"a = 1\n", "my notes": b"Tea.", "a.png": A, "doc.pdf": pdf("Hello"), "tool": b"\x7fELF\0"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


def test_one_text_file_is_the_prompt_and_several_keep_their_names(folder, monkeypatch):
    assert prompt_content(None, ["a.py"], []) == "a = 1"
    assert prompt_content("Why?", ["a.py"], []) == fenced("a.py", "a = 1") + "Why?"
    assert prompt_content(None, ["a.py", "my notes"], []) == fenced("a.py", "a = 1") + fenced("my notes", "Tea.")
    assert prompt_content(None, ["a.py"], ["a.png"]) == [part(A), {"type": "text", "text": "a = 1"}]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Piped.\n")))
    assert prompt_content("Why?", ["-", "doc.pdf"], []) == fenced("doc.pdf", "[Page 1]\nHello") + "Piped.\n\nWhy?"
    with pytest.raises(InputError, match="prompt is empty"):
        prompt_content(None, ["-"], ["a.png"])


@pytest.mark.parametrize(
    "spell", [shlex.quote, lambda path: path.replace(" ", r"\ "), lambda path: Path(path).as_uri()]
)
@pytest.mark.parametrize("name", ["a.py", "my notes", "a.png", "doc.pdf"])
def test_a_dragged_file_is_attached(folder, name, spell):
    dragged = spell(str(folder / name))
    for message, words in (f"{dragged} ", ""), (f"Explain {dragged}", "Explain"), (f"Is {dragged}, then?", None):
        taken = take_dragged(message)
        assert [attachment.name for attachment in taken.attachments] == [name] and not taken.notices
        assert taken.words == (f"Is {name}, then?" if words is None else words)
    assert take_dragged(str(folder / name)).attachments == taken.attachments


@pytest.mark.parametrize(
    ("message", "notice"),
    [
        ("Why is {}/tool slow?", "a PDF or an image"),
        ("Tidy up {}", "is a folder"),
        ("What is in {}/gone.png?", "no file"),
        ("Where does ~/a.py go?", "Only the path"),
        ("GET /api/v1/users gives 1 / 2 to /dev/null", None),
        ("Traceback:\n{}/a.py\nWhy?", None),
    ],
)
def test_a_path_that_is_not_attached_stays_in_the_message(folder, message, notice):
    taken = take_dragged(message := message.format(folder))
    assert (taken.words, taken.attachments) == (message, [])
    assert [notice in line for line in taken.notices] == ([True] if notice else [])


def test_a_folder_that_is_dragged_alone_is_attached(folder):
    assert [attachment.summary for attachment in take_dragged(f"{folder} ").attachments] == ["3 files"]
