"""What a chat keeps through damage, a full disk and a second window."""

import errno
import os
import shutil
from unittest.mock import Mock

import pytest

import ds4mlx
from ds4mlx.cli.commands.chat import library
from ds4mlx.cli.commands.chat.chat import Chat
from ds4mlx.cli.commands.chat.commands import obey
from ds4mlx.cli.commands.chat.front import Pipe
from ds4mlx.folders import cache_folder
from ds4mlx.kv_cache import container
from ds4mlx.kv_cache.conversation import Conversation
from ds4mlx.kv_cache.pages import PAGE
from tests.cli.scripted import ScriptedSession
from tests.conftest import DATA


@pytest.fixture
def window(scripted):
    """Opens a chat, on the latest saved one if there is any."""

    def window():
        front = Pipe(relayed=False)
        chat = Chat(scripted.load(None), front, {}, {}, prefixes=cache_folder() / "prefixes", reasoning=False)
        if saved := library.latest():
            chat.resume(saved)
        return chat

    return window


def asked(saved):
    return "".join(message["content"] for message in saved.messages if message["role"] == "user")


def on_disk():
    return sorted(map(asked, library.chats()))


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
    obey(window(), "a")
    windows = {"1": window(), "2": window()}
    for line in lines:
        obey(windows[line[0]], line[2:])
    assert on_disk() == kept


def test_a_long_reply_is_saved_as_it_comes(window, monkeypatch):
    monkeypatch.setattr("ds4mlx.cli.commands.chat.chat.SAVE_SECONDS", 0)
    seen = []
    monkeypatch.setattr("ds4mlx.cli.ui.plain.PlainReply.show", lambda *_: seen.append(library.latest().messages[-1]))
    obey(window(), 'say "one two three"')
    assert seen[0]["role"] == "user" and len({message["content"] for message in seen}) > 3


def test_a_message_whose_reply_failed_stays(window, scripted, monkeypatch):
    chat = window()
    with monkeypatch.context() as patch, pytest.raises(ds4mlx.Error):
        patch.setattr(ScriptedSession, "stream_generate", Mock(side_effect=ds4mlx.Error))
        obey(chat, "a")
    obey(chat, "b")
    assert on_disk() == ["ab"]


@pytest.mark.parametrize("failure", [ds4mlx.ContextError, ds4mlx.Error, KeyboardInterrupt])
@pytest.mark.parametrize(("then", "kept"), [("/undo", "ab"), ("/retry", "ac"), ("/edit d", "ad"), ("/new", "abc")])
def test_an_edit_replaces_a_turn_only_once_it_has_an_answer(window, monkeypatch, failure, then, kept):
    chat = window()
    for line in "ab":
        obey(chat, line)
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(ScriptedSession, "stream_generate", Mock(side_effect=failure))
        obey(chat, "/edit c")
    assert on_disk() == ["abc"]
    obey(chat, then)
    assert on_disk() == [kept] and library.latest().messages[3]["content"]


@pytest.fixture
def disk(home, monkeypatch):
    """Makes the user's folders a disk of `disk.size` bytes. As on APFS, an overwrite needs free room too."""

    def used():
        return sum(path.stat().st_size for path in home.rglob("*") if path.is_file())

    def pwrite(descriptor, data, offset, real=os.pwrite):
        if used() + max(len(data), offset + len(data) - os.fstat(descriptor).st_size) > used.size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data, offset)

    def save(session, path):
        state = [(str(page), bytes([page + 1]) * PAGE) for page in range(2 * len(session.messages))]
        container.write(path, Conversation(session.messages, session.notes), state)

    used.size = 1 << 30
    monkeypatch.setattr(os, "pwrite", pwrite)
    monkeypatch.setattr(ScriptedSession, "save", save)
    return used


def test_on_a_full_disk_the_oldest_cached_prompts_give_way(window, disk, caplog):
    (folder := cache_folder() / "prefixes").mkdir(parents=True)
    for age in range(20):
        (path := folder / f"{age}.prefix.safetensors").write_bytes(bytes(4 * PAGE))
        os.utime(path, (0, 1000 - age))
    disk.size = disk()
    chat = window()
    for line in "abcdef":
        obey(chat, line)
    assert on_disk() == ["abcdef"] and not caplog.text
    ages = sorted(int(path.name.partition(".")[0]) for path in folder.iterdir())
    assert 5 < len(ages) < 20 and ages == list(range(len(ages)))


def test_with_no_cache_left_saved_state_gives_way_to_messages(window, disk, caplog):
    chat = window()
    obey(chat, "a")
    disk.size = disk()
    obey(chat, "b")
    assert on_disk() == ["ab"] and "The messages are saved" in caplog.text
    disk.size = 1 << 30
    obey(chat, "c")
    disk.size = disk()
    for line in "/new", "d":
        obey(chat, line)
    assert [asked(saved) for saved in library.chats()] == ["d", "abc"] and "not saved" not in caplog.text


def test_a_disk_with_no_room_at_all_is_said_once_and_blames_no_other_window(window, disk, caplog):
    chat = window()
    obey(chat, "a")
    disk.size = 0
    for line in "bc":
        obey(chat, line)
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
    obey(chat, "a")
    disk.size = 1 << 30
    obey(chat, "/new")
    assert on_disk() == ["a"]


def test_with_no_room_to_copy_the_state_of_version_1_the_messages_are_saved(window, disk):
    library.folder().mkdir(parents=True)
    shutil.copy(DATA / "formats" / "session-1.safetensors", library.path_of("old"))
    disk.size = disk() + 3 * PAGE
    obey(window(), "more")
    assert asked(library.find("old")).endswith("more")


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_damaged_state_costs_a_prefill_and_the_next_turn_mends_it(run, damage):
    run("chat", "--max-tokens", 1, stdin="a")
    path = library.latest().path
    data = bytearray(path.read_bytes())
    data[-3 * PAGE] ^= 1
    path.write_bytes(data if damage == "flip" else data[: -3 * PAGE])
    assert "is damaged, so it will be read again" in run("chat", "--resume", stdin="b").err
    assert "damaged" not in run("chat", "--resume").err and on_disk() == ["ab"]


def test_a_chat_in_version_1_opens_whole(run, scripted):
    library.folder().mkdir(parents=True)
    shutil.copy(DATA / "formats" / "session-1.safetensors", library.path_of("old"))
    before = library.latest().messages
    assert run("chat", "demo", "--resume", stdin="more").status == 0
    assert before and library.find("old").messages[:-2] == before


def test_damaged_messages_and_notes_are_named_and_the_rest_goes_on(run, v41_tiny, scripted):
    run("chat", v41_tiny, stdin="a\nb\nc")
    path = library.latest().path
    path.write_bytes(path.read_bytes().replace(b'"content": "b"', b'"content": "x"').replace(b'"notes"', b'"nites"'))
    assert library.latest().damage.startswith("message 3 of 6, and the settings")
    run("chat", "--resume", stdin="d")
    assert on_disk() == ["acd"] and not library.latest().damage and scripted.source == str(v41_tiny)
