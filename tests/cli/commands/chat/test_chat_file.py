"""What a chat keeps through damage, a full disk and a second window."""

import errno
import fcntl
import os
import shutil
from unittest.mock import Mock

import pytest

import ds4mlx
from ds4mlx import chats, processes
from ds4mlx.cli.commands.chat.chat import Chat
from ds4mlx.cli.commands.chat.commands import handle_line
from ds4mlx.cli.commands.chat.ui import Pipe
from ds4mlx.folders import cache_folder
from ds4mlx.kv_cache import container
from ds4mlx.kv_cache.pages import PAGE
from tests.conftest import DATA


@pytest.fixture
def window(scripted):
    """Opens a chat, on the latest saved one if there is any."""

    def window():
        front = Pipe(relayed=False)
        chat = Chat(scripted.load(None), front, {}, {}, cache_dir=cache_folder() / "prefixes", reasoning=False)
        if saved := chats.latest():
            chat.resume(saved)
        return chat

    return window


def asked(saved):
    return "".join(message["content"] for message in saved.messages if message["role"] == "user")


def on_disk():
    return sorted(map(asked, chats.saved_chats()))


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        (["1 b", "2 c", "1 d", "2 e"], ["abd", "ace"]),
        (["1 b", "2 /save mine", "2 c"], ["ab", "ac"]),
        (["2 /save mine", "1 b", "2 c"], ["ab", "ac"]),
        (["1 b", "2 /undo"], ["", "ab"]),
        (["1 /set seed 1", "2 b"], ["ab"]),
        (["1 /save mine", "1 b"], ["ab"]),
    ],
)
def test_two_windows_lose_neithers_turns(window, lines, kept):
    handle_line(window(), "a")
    windows = {"1": window(), "2": window()}
    for line in lines:
        handle_line(windows[line[0]], line[2:])
    assert on_disk() == kept


def test_a_long_reply_is_saved_as_it_comes(window, monkeypatch):
    monkeypatch.setattr("ds4mlx.cli.commands.chat.chat.SAVE_SECONDS", 0)
    seen = []
    monkeypatch.setattr("ds4mlx.cli.ui.plain.PlainReply.show", lambda *_: seen.append(chats.latest().messages[-1]))
    handle_line(window(), 'say "one two three"')
    assert seen[0]["role"] == "user" and len({message["content"] for message in seen}) > 3


def test_a_message_whose_reply_failed_stays(window, scripted, monkeypatch):
    chat = window()
    with monkeypatch.context() as patch, pytest.raises(ds4mlx.Error):
        patch.setattr(chat.engine, "submit", Mock(side_effect=ds4mlx.Error))
        handle_line(chat, "a")
    handle_line(chat, "b")
    assert on_disk() == ["ab"]


@pytest.mark.parametrize("failure", [ds4mlx.ContextError, ds4mlx.Error, KeyboardInterrupt])
@pytest.mark.parametrize(("then", "kept"), [("/undo", "ab"), ("/retry", "ac"), ("/edit d", "ad"), ("/new", "abc")])
def test_an_edit_replaces_a_turn_only_once_it_has_an_answer(window, monkeypatch, failure, then, kept):
    chat = window()
    for line in "ab":
        handle_line(chat, line)
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(chat.engine, "submit", Mock(side_effect=failure))
        handle_line(chat, "/edit c")
    assert on_disk() == ["abc"]
    handle_line(chat, then)
    assert on_disk() == [kept] and chats.latest().messages[3]["content"]


@pytest.fixture
def disk(home, monkeypatch):
    """Makes the user's folders a disk of `disk.size` bytes. As on APFS, an overwrite needs free room too."""

    def used():
        return sum(path.stat().st_size for path in home.rglob("*") if path.is_file())

    def pwrite(descriptor, data, offset, real=os.pwrite):
        if used() + max(len(data), offset + len(data) - os.fstat(descriptor).st_size) > used.size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data, offset)

    used.size = 1 << 30
    monkeypatch.setattr(os, "pwrite", pwrite)
    return used


def test_on_a_full_disk_the_oldest_cached_prompts_give_way(window, disk, caplog):
    (folder := cache_folder() / "prefixes").mkdir(parents=True)
    for age in range(20):
        (path := folder / f"{age}.prefix.safetensors").write_bytes(bytes(4 * PAGE))
        os.utime(path, (0, 1000 - age))
    disk.size = disk()
    chat = window()
    handle_line(chat, "a" * 3 * PAGE)
    assert on_disk() == ["a" * 3 * PAGE] and not caplog.text
    ages = sorted(int(path.name.partition(".")[0]) for path in folder.iterdir())
    assert 0 < len(ages) < 20 and ages == list(range(len(ages)))


def test_a_disk_with_no_room_at_all_is_said_once_and_blames_no_other_window(window, disk, caplog):
    chat = window()
    handle_line(chat, "a")
    disk.size = 0
    for line in "bc":
        handle_line(chat, line)
    assert caplog.text.count("This chat is not saved") == 1 and "not saved" in chat.summary()
    disk.size = 1 << 30
    chat.close()
    assert on_disk() == ["abc"] and "Another window" not in caplog.text


@pytest.mark.parametrize("leave", ["/new", "/resume 1", "/quit", None], ids=str)
def test_leaving_a_chat_that_is_not_saved_is_refused_once(run, scripted, disk, monkeypatch, leave):
    def typed():
        yield "a"
        disk.size = 0
        yield from ("b", leave, "c", leave, leave)

    def read(front, summary):
        front.interactive = True
        if line := next(lines, None):
            return line
        raise EOFError

    lines = typed()
    monkeypatch.setattr(Pipe, "read", read)
    assert run("chat").err.count("would be lost") == 2
    assert len(scripted.requests[-1][0]) == 5


def test_leaving_tries_the_disk_once_more(window, disk):
    chat = window()
    disk.size = 0
    handle_line(chat, "a")
    disk.size = 1 << 30
    handle_line(chat, "/new")
    assert on_disk() == ["a"]


@pytest.mark.parametrize("name", ["session-1", "session-2", "session-2-images"])
def test_a_chat_of_an_earlier_release_opens_whole_and_then_holds_only_messages(run, scripted, name):
    chats.folder().mkdir(parents=True)
    shutil.copy(DATA / "formats" / f"{name}.safetensors", chats.path_of("old"))
    before = chats.latest().messages
    assert run("chat", "demo", "--resume", stdin="more").status == 0
    assert before and chats.find("old").messages[:-2] == before
    with container.reading(chats.path_of("old")) as file:
        assert file.state() is None


@pytest.mark.parametrize(("locked", "kept"), [("folder", ["ab"]), ("file", ["a", "ab"])])
def test_a_window_that_is_suspended_in_a_save_holds_up_no_other(window, monkeypatch, locked, kept):
    monkeypatch.setattr(chats, "_LOCK_SECONDS", 0.01)
    chat = window()
    handle_line(chat, "a")
    with processes.locked(chat.file.path if locked == "file" else chats.folder() / ".lock", fcntl.LOCK_EX):
        handle_line(chat, "b")
    assert on_disk() == kept


def test_damaged_messages_and_notes_are_named_and_the_rest_goes_on(run, v41_tiny, scripted):
    run("chat", v41_tiny, stdin="a\nb\nc")
    path = chats.latest().path
    path.write_bytes(path.read_bytes().replace(b'"content": "b"', b'"content": "x"').replace(b'"notes"', b'"nites"'))
    assert chats.latest().damage.startswith("message 3 of 6, and the settings")
    run("chat", "--resume", stdin="d")
    assert on_disk() == ["acd"] and not chats.latest().damage and scripted.source == str(v41_tiny)
