"""Session files as bytes: saves, kills, damage and full disks, with no model."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import stat
from itertools import groupby

import pytest
from safetensors import safe_open

from ds4mlx import SessionFileError
from ds4mlx.kv_cache import container, pages
from ds4mlx.kv_cache.container import read_conversation
from ds4mlx.kv_cache.conversation import Conversation
from ds4mlx.kv_cache.pages import PAGE
from tests.goldens import DATA

ROWS = random.Random(0).randbytes(5 * PAGE + 7)
STATE_START = 4096 + 2 * 8192


def talk(*texts):
    return Conversation([{"role": "user", "content": text} for text in texts], {"note": 1})


FIRST = talk("one", "a secret", "\x1e\n é"), {"rows": ROWS, "text": b"a secret", "nothing": b""}
SECOND = talk("one", "two"), {"rows": ROWS[: 3 * PAGE] + random.Random(1).randbytes(4 * PAGE), "text": b"other"}


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    """They take most of the time, and only a power cut could tell."""
    monkeypatch.setattr(os, "fsync", lambda file: None)
    monkeypatch.setattr(container, "_sync", lambda file: None)


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "new" / "file", FIRST)
    return tmp_path / "new" / "file"


def write(path, save):
    container.write(path, save[0], save[1].items())


def read(path):
    with container.reading(path) as saved:
        state = saved.state()
        return saved.conversation(), {name: bytes(state.read(name)) for name in state.names} if state else {}


def flipped(data, *places):
    data = bytearray(data)
    for place in places:
        data[place] ^= 1 << place % 8
    return data


def test_any_run_of_saves_reads_back_and_stays_a_safetensors_file(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "PAGE", 64)  # so that the directory is a tree of several levels
    draw, texts, strings, path = random.Random(0), [], {}, tmp_path / "file"
    for _ in range(80):
        texts = [*texts[: draw.choice([None, None, None, -2])], "x" * draw.choice([0, 10, 3000])]
        if draw.random() < 0.5:
            name, more = draw.choice("abc"), draw.choice([0, 1, 63, 64, 65, 2000])
            kept = strings.get(name, b"")[: draw.choice([None, None, draw.randrange(500)])]
            strings = strings | {name: kept + draw.choice([bytes, draw.randbytes])(more)} if more else {}
        write(path, (talk(*texts), strings))
        assert read(path) == (talk(*texts), strings)
        with safe_open(path, "np") as file:
            assert file.metadata()["version"] == "2" and file.get_slice("pages").get_shape()[1] == 64
            capacity = file.get_tensor("conversation").shape[1]
    assert capacity > 8192


def test_what_is_taken_back_is_wiped_and_its_room_used_again(path):
    write(path, SECOND)
    assert b"a secret" not in path.read_bytes()
    size = path.stat().st_size
    for turn in range(10):
        write(path, (SECOND[0], SECOND[1] | {"text": bytes([turn])}))
        assert path.stat().st_size <= size
    write(path, (SECOND[0], {}))
    assert path.stat().st_size == STATE_START


def test_a_new_message_rewrites_neither_the_old_ones_nor_the_state(path, monkeypatch):
    picture = random.Random(0).randbytes(300_000).hex()
    write(path, (talk(picture), FIRST[1]))
    written, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: written.append(len(args[1])) or pwrite(*args))
    write(path, (talk(picture, "more"), FIRST[1]))
    assert read(path) == (talk(picture, "more"), FIRST[1]) and sum(written) == STATE_START


def test_files_and_new_folders_are_private(path):
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]


def killed_save(path, writes):
    pwrite = os.pwrite

    def fatal(descriptor, data, offset):
        nonlocal writes
        writes -= 1
        written = pwrite(descriptor, data[: 150 if writes < 0 and offset else None], offset)
        if writes < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    os.pwrite = fatal
    write(path, SECOND)


def in_a_child(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    return child


def test_the_header_is_written_alone_between_two_syncs(path, monkeypatch):
    """Or a power cut could leave a header that points to pages which never reached the disk."""
    events = []
    pwrite = os.pwrite

    def recording(descriptor, data, offset):
        events.append("write" if offset else "header")
        return pwrite(descriptor, data, offset)

    monkeypatch.undo()
    monkeypatch.setattr(os, "pwrite", recording)
    monkeypatch.setattr(os, "fsync", lambda file: events.append("sync"))
    write(path, SECOND)
    assert [event for event, _ in groupby(events)] == ["write", "sync", "header", "sync", "write", "sync"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_in_any_write_leaves_one_save_or_the_other(path):
    outcomes = []
    for writes in range(14):
        (child := in_a_child(killed_save, path, writes)).join()
        assert child.exitcode == -signal.SIGKILL
        outcomes.append([FIRST, SECOND].index(read(path)))
        in_a_child(killed_save, path, 0).join()  # the next save must not begin on the one copy that is whole
        assert read(path) == [FIRST, SECOND][outcomes[-1]]
        path.unlink()
        write(path, FIRST)
    assert outcomes == [0] * 7 + [1] * 7
    in_a_child(killed_save, path.with_name("first"), 2).join()
    assert not path.with_name("first").exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_writers_and_a_reader_never_see_a_mixture(path):
    writers = [in_a_child(lambda s=s: [write(path, s) for _ in range(10)]) for s in (FIRST, SECOND)]
    while any(writer.is_alive() for writer in writers):
        assert read(path) in (FIRST, SECOND)
    assert [writer.exitcode for writer in writers] == [0, 0]


def test_no_changed_byte_and_no_cut_in_the_state_loses_a_message_and_the_next_save_mends_all(path):
    whole, draw = path.read_bytes(), random.Random(0)
    version = whole.index(b'"version": "2"') + 12  # which could be told from a later version only by guessing
    records = range(4096, whole.index(b"\0", 4096))
    places = [
        *range(version),
        *range(version + 1, whole.index(b"}}") + 9),
        *records,
        *draw.sample(range(len(whole)), 40),
    ]
    cuts = [records.stop, STATE_START, len(whole) - 1, *draw.sample(range(records.stop, len(whole)), 20)]
    for damaged in [*(flipped(whole, place) for place in places[::3]), *(whole[:cut] for cut in cuts)]:
        path.write_bytes(damaged)
        assert read_conversation(path) == FIRST[0]
        try:
            assert read(path)[1] in (FIRST[1], {})
        except SessionFileError as error:
            assert str(path) in str(error)
        write(path, FIRST)
        assert read(path) == FIRST and path.read_bytes().count(whole[records.start : records.stop]) == 2


def test_damage_to_both_copies_loses_only_the_messages_that_it_touches_and_says_which(path):
    write(path, (talk("aaa", "bbb", "ccc", "ddd"), {}))
    whole = path.read_bytes()

    def without(first, second):
        path.write_bytes(flipped(whole, *map(whole.index, first), *map(whole.rindex, second)))
        conversation = read_conversation(path)
        return "".join(message["content"][0] for message in conversation.messages), conversation.damage

    assert without([b"aaa"], [b"ddd"]) == ("abcd", "")
    assert without([b"bbb", b"ccc"], [b"bbb"]) == ("acd", "message 2 of 4")
    assert without([b"aaa", b"ddd"], [b"aaa", b"ddd"]) == ("bc", "messages 1 and 4 of 4")
    assert without([b"note"], [b"note"]) == ("abcd", "the settings and any message after number 4")
    path.write_bytes(bytes(8192) + whole[8192:])
    assert read_conversation(path) == talk("aaa", "bbb", "ccc", "ddd")


def test_a_file_that_is_cut_off_can_be_saved_over(path):
    os.truncate(path, STATE_START + 3 * PAGE)
    write(path, SECOND)
    assert read(path) == SECOND


def test_a_save_that_fills_the_disk_gives_the_room_back(path, monkeypatch):
    size, pwrite = path.stat().st_size, os.pwrite

    def limited(descriptor, data, offset):
        if offset >= size + PAGE + 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data[: size + PAGE + 5 - offset], offset)

    monkeypatch.setattr(os, "pwrite", limited)
    with pytest.raises(SessionFileError, match="No space left"):
        write(path, SECOND)
    assert read(path) == FIRST and path.stat().st_size == size


def test_version_1_opens_and_can_be_saved_over(tmp_path):
    path = shutil.copyfile(DATA / "formats" / "session-1.safetensors", tmp_path / "file")
    conversation, state = read(path)
    assert conversation.messages[0]["content"] == "What is ds4mlx?" and state.pop("conversation")
    write(path, (talk("new"), state))
    assert read(path) == (talk("new"), state)


def test_version_1_keeps_its_messages_when_its_directory_is_lost(tmp_path):
    path = shutil.copyfile(DATA / "formats" / "session-1.safetensors", tmp_path / "file")
    whole = container.read_conversation(path)
    data = path.read_bytes()
    for damaged in data.replace(b'"outline"', b'"outlinE"'), data[:-1]:
        path.write_bytes(damaged)
        with container.reading(path) as saved, pytest.raises(SessionFileError):
            saved.state()
        assert container.read_conversation(path) == whole


@pytest.mark.parametrize("content", [b"", b"text", b"\x02\0\0\0\0\0\0\0{}", b"\x02\0\0\0\0\0\0\0[]"])
def test_another_kind_of_file_is_named_and_can_be_saved_over(path, content):
    path.write_bytes(content)
    with pytest.raises(SessionFileError, match="not a saved session"):
        read_conversation(path)
    write(path, FIRST)
    assert read(path) == FIRST


def test_a_later_version_asks_for_an_upgrade(path):
    path.write_bytes(path.read_bytes().replace(b'"version": "2"', b'"version": "3"'))
    with pytest.raises(SessionFileError, match=r"version 3 .* Upgrade"):
        read(path)


def test_paths_that_cannot_be_files(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    for bad in pipe, path.parent, path / "below":
        for action in read, lambda bad: write(bad, FIRST):
            with pytest.raises(SessionFileError, match=str(bad)):
                action(bad)
