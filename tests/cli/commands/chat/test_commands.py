"""The commands, piped in, on scripted tokens."""

import json
import re

import pytest

from ds4mlx import chats
from ds4mlx.attachments import read_attachment, user_content
from ds4mlx.chats import split_attachments
from ds4mlx.cli.commands.chat.commands import COMMANDS
from ds4mlx.cli.commands.chat.ui import Pipe


@pytest.fixture
def chat(run, scripted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def chat(*lines, flags=()):
        result = run("chat", *flags, stdin="\n".join(lines))
        result.asked = [[m["content"] for m in sent if m["role"] != "assistant"] for sent, _ in scripted.requests]
        return result

    return chat


def test_piped_lines_are_a_conversation_in_plain_text(chat, scripted):
    result = chat('say "**one**"', "", "two\\", "lines", "/quit", "never")
    assert (result.status, result.out) == (0, "**one**\nmessages=3 lines=2 last='two\\nlines'\n")
    assert "Let me see." in result.err and "\x1b" not in result.err
    assert scripted.requests[1][0][1] == {"role": "assistant", "content": "**one**", "reasoning_content": "Let me see."}


@pytest.mark.parametrize(
    ("lines", "last_asked"),
    [
        (["a", "b", "/retry"], ["a", "b"]),
        (["a", "b", "/undo", "c"], ["a", "c"]),
        (["a", "b", "/edit c"], ["a", "c"]),
        (["a", "/system S", "b"], ["S", "a", "b"]),
        (["/system S", "a", "/system T", "/new", "b"], ["T", "b"]),
        (["/system S", "/system off", "a"], ["a"]),
        (['"""', "/new\\", "", '"""Doc."""', '"""', '"""b"""'], ['/new\\\n\n"""Doc."""', "b"]),
        (['/system """S', 'T"""', '"""Doc.""" is what?'], ["S\nT", '"""Doc.""" is what?']),
        (["/Users/me/a.txt is what?", "// why", " /new"], ["/Users/me/a.txt is what?", "// why", " /new"]),
    ],
)
def test_what_the_model_is_asked(chat, lines, last_asked):
    result = chat(*lines)
    assert (result.status, result.asked[-1]) == (0, last_asked)


def test_settings(chat, scripted):
    changes = ["/set temp=0.5", "/set TOP_K 4", "/set stop a 'b c'", "/set draft off", "/set seed default", "/think 30"]
    result = chat(*changes, "a", "/set", "/think off", "/set draft auto", "b", flags=["--seed", 1])
    first, second = (options for _, options in scripted.requests)
    assert first == {"temperature": 0.5, "top_k": 4, "stop": ("a", "b c"), "draft": False, "think": 30}
    assert second["think"] is False and "draft" not in second and "a 'b c'" in result.err


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("/rety", "Did you mean /retry?"),
        ("/retry", "nothing to retry"),
        ("/new chat please", "takes nothing"),
        ("/set heat 1", "no setting called heat"),
        ("/set temperature", "Give temperature a value"),
        ("/set temperature 0,7", "temperature must be a number"),
        ("/set top-p 7", "top"),
        ("/think 101", "from 1 to 100"),
        ("/read", "Name a file"),
        ("/read gone.txt", "No such file"),
        ("/copy", "no answer to copy"),
        ("/resume 3", "no saved chat 3"),
        ("/stats", "no reply"),
        *(
            (f"/{verb} {name}", "A chat's name")
            for verb in ("save", "resume")
            for name in ("../a", "/a", "..", "a" * 99)
        ),
    ],
)
def test_a_mistake_is_explained_and_the_chat_goes_on(chat, line, complaint):
    result = chat(line, "hello")
    assert complaint in result.err and (result.status, result.asked) == (1, [["hello"]])


def test_files_go_with_the_next_message_and_survive_an_edit(chat, tmp_path):
    (tmp_path / "my notes.md").write_bytes("\ufeff```\r\ncafé\r\n```\r\n".encode())
    (tmp_path / "b.txt").write_text("b")
    result = chat("/read 'my notes.md' b.txt", "/undo", "Why?", "/edit How?", "And?")
    assert result.asked[-1] == ["File: my notes.md\n````\n```\ncafé\n```\n````\n\nHow?", "And?"]


def test_a_file_that_cannot_fit_or_is_binary_is_refused(chat, tmp_path):
    (tmp_path / "long.txt").write_text("word " * 500)
    (tmp_path / "image.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    result = chat("/read long.txt", "/read image.png", "hello", flags=["--context", 400])
    assert re.search(r"the context has room for 3\d\d", result.err) and "image.png cannot be" in result.err
    assert result.asked == [["hello"]]


@pytest.mark.parametrize("text", ["a", "```\n\nFile: b\n```\n", "`````", "x\n```\n\n"])
def test_no_file_can_end_its_own_fence(text):
    assert split_attachments(user_content("words", [read_attachment(text.encode(), "a")] * 2)) == (["a", "a"], "words")


def test_export_writes_markdown_or_json_and_overwrites_nothing(chat, tmp_path):
    (tmp_path / "mine.md").write_text("mine")
    result = chat('say "Yes"', "/export a.md", "/export a.json", "/export mine.md", "/export")
    expected = '# say "Yes"\n\n## User\n\nsay "Yes"\n\n## Assistant\n\n> Let me see.\n\nYes\n'
    assert [path.read_text() for path in sorted(tmp_path.glob("*.md"))] == [expected, expected, "mine"]
    assert json.loads((tmp_path / "a.json").read_text())[1]["content"] == "Yes" and "File exists" in result.err


def test_the_name_of_a_chats_file_stays_text(chat):
    chat("a")
    chats.latest().path.rename(chats.folder() / "\x1b[31m.safetensors")
    shown = chat("/resume 1", "/sessions").err
    assert shown.count("␛[31m") == 2 and "\x1b" not in shown


def test_help_and_stats(chat):
    shown = chat("/help", "a", "/stats").err
    assert all(name in shown for name in COMMANDS) and "0 cached" in shown


@pytest.mark.parametrize(("word", "think"), [("high", 75), ("LOW", 50), ("max", 100), ("none", False), ("7", 7)])
def test_efforts_have_the_names_that_the_apis_give_them(chat, scripted, word, think):
    chat(f"/think {word}", "a")
    chat("a", flags=["--effort", word])
    assert [options["think"] for _, options in scripted.requests] == [think, think]


def test_a_change_that_costs_a_long_prefill_says_so(chat):
    assert "tokens again" not in chat("a", "/think off", "1 " * 2000, "/think hide", "/think off", "/set seed 1").err
    assert chat("1 " * 2000, "/think off", "/system S", "/set think 3").err.count("tokens again") == 3


def test_a_folder_is_one_attachment_and_is_not_added_twice(chat, tmp_path):
    (tmp_path / "src").mkdir()
    for name in "a.py", "b.py", "c.bin":
        (tmp_path / "src" / name).write_bytes(b"\0" if name == "c.bin" else b"text")
    result = chat("/read src", "/read src", "Why?", "/read src", "/undo", "And?")
    expected = [(["src/a.py", "src/b.py"], "Why?"), ([], "And?")]
    assert [split_attachments(content) for content in result.asked[-1]] == expected
    assert "src (2 files, " in result.err and "c.bin" in result.err


def test_copy_takes_the_answer_or_a_code_block_with_its_tabs(chat, monkeypatch):
    answer = "Run:\n```make\nall:\n\tcc a.c\n```\n1. Then\n   ```\n   make\n   ```"
    copied = []
    monkeypatch.setattr(Pipe, "copy", lambda _, text: copied.append(text))
    result = chat(f"say {json.dumps(answer)}", "/copy", "/copy 1", "/copy code", "/copy 3")
    assert copied == [answer, "all:\n\tcc a.c\n", "make\n"] and "has 2 code blocks" in result.err
