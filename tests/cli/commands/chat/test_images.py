"""Images in the chat and in `generate`, on scripted tokens."""

import shlex

import pytest

from ds4mlx.attachments import read_attachment
from ds4mlx.cli.commands.chat.ui import Pipe
from tests.cli.scripted import ScriptedLoader
from tests.images.pictures import A, B, user

SCREENSHOT = "Screenshot 2026-03-04 at 9.41.07\u202fPM.png"


@pytest.fixture
def scripted(v41_vision, monkeypatch, tmp_path):
    engine = ScriptedLoader(v41_vision)
    monkeypatch.setattr("ds4mlx.load", engine.load)
    monkeypatch.chdir(tmp_path)
    for name, data in {SCREENSHOT: B, "Bob's (1).PNG": A, "a.png": A, "cut.png": B[:-400]}.items():
        (tmp_path / name).write_bytes(data)
    yield engine
    engine.close()


@pytest.fixture
def chat(run, scripted, monkeypatch):
    """Lines that someone types."""
    monkeypatch.setattr(Pipe, "__enter__", lambda front: setattr(front, "interactive", True) or front)
    return lambda *lines, flags=(): run("chat", *flags, stdin="\n".join(lines))


def last(scripted):
    return scripted.requests[-1][0][-1]


def escaped(path):
    return "".join(f"\\{c}" if c in " '()" else c for c in str(path))


WAYS = {
    "escaped": escaped,
    "single quotes": lambda path: shlex.quote(str(path)),
    "double quotes": lambda path: f'"{path}"',
    "a plain space": lambda path: escaped(path).replace("\u202f", " "),
    "a URL": lambda path: path.as_uri(),
}


@pytest.mark.parametrize("way", WAYS)
def test_dragged_files_are_attached(chat, scripted, tmp_path, way):
    shot, other = (WAYS[way](tmp_path / name) for name in (SCREENSHOT, "Bob's (1).PNG"))
    result = chat(f"{shot} {other} Compare them", "/new", f"/image {shot} ", f"Is {other} better?")
    assert scripted.requests[0][0] == [user(B, A, "Compare them")]
    assert last(scripted) == user(B, A, "Is Bob's (1).PNG better?")
    assert "PM.png (162 × 207, 18 tokens)" in result.err and "Bob's (1).PNG (39 × 22, 10 tokens)" in result.err


@pytest.mark.parametrize("name", [SCREENSHOT, SCREENSHOT.replace("\u202f", " ")])
def test_a_screenshots_name_is_found_as_it_is_typed(chat, run, scripted, v41_vision, tmp_path, name):
    chat(f"/image {name}", "Look", "/new", f"{tmp_path}/{name}", "Look")
    run("generate", v41_vision, "--image", name, "-p", "Look")
    assert [messages for messages, _ in scripted.requests] == [[user(B, "Look")]] * 3


def test_other_paths_stay_text(chat, scripted, tmp_path):
    said = ["Why is /no/such/logo.png missing?", "What of a.png", f"Log:\n{tmp_path}/a.png\nend", f"{tmp_path}/a.png"]
    result = chat(said[0], said[1], said[2].replace("\n", "\\\n"), f'"""{said[3]}"""')
    assert [message["content"] for message in scripted.requests[-1][0][::2]] == said
    assert "There is no file /no/such/logo.png" in result.err


def test_a_path_in_piped_input_stays_text(run, scripted, tmp_path):
    run("chat", stdin=f"{tmp_path}/a.png")
    assert last(scripted)["content"] == f"{tmp_path}/a.png"


def test_images_are_edited_taken_back_saved_and_exported(chat, scripted, tmp_path):
    chat("/image a.png", f"/image {SCREENSHOT}", "/undo", "First words", "/edit Better words", "/export chat.md")
    assert last(scripted) == user(A, "Better words")
    assert "*(an image)*\n\nBetter words" in (tmp_path / "chat.md").read_text()
    (tmp_path / "a.png").unlink()
    result = chat("/sessions", "More", flags=["--resume"])
    assert scripted.requests[-1][0][0] == user(A, "Better words") and "base64" not in result.err


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("cut.png", "cut short"), ("absent.png", "No such file")],
)
def test_a_bad_file_is_named_and_nothing_is_attached(chat, run, scripted, name, complaint):
    result = run("generate", "--image", name, "-p", "Look")
    assert result.status and complaint in result.err and not hasattr(scripted, "source")  # before the model loads
    result = chat(f"/image a.png {name}", "Hello")
    assert complaint in result.err and last(scripted)["content"] == "Hello"


def test_an_image_that_does_not_fit_is_refused(chat):
    assert "takes 18 tokens, and the context has room" in chat(f"/image {SCREENSHOT}", flags=["--context", 16]).err


def test_a_model_with_no_tower_refuses_an_image_before_it_loads(run, scripted, v41_blind):
    for model in [v41_blind], []:
        result = run("generate", *model, "--image", "a.png", "-p", "Look")
        assert result.status and "no vision tower" in result.err and not hasattr(scripted, "source")


def test_a_dragged_text_file_and_the_clipboard_are_attached(chat, scripted, tmp_path, monkeypatch):
    monkeypatch.setattr("ds4mlx.cli.commands.chat.commands.read_clipboard", lambda: read_attachment(A, "clipboard"))
    (tmp_path / "notes.txt").write_text("Buy milk.")
    chat("/paste", f"{tmp_path}/notes.txt What?", "/edit Why?")
    assert last(scripted) == user(A, "File: notes.txt\n```\nBuy milk.\n```\n\nWhy?")
