import multiprocessing
import os
import random
import signal
import stat

import pytest
from safetensors import safe_open

from ds4mlx import SessionFileError
from ds4mlx.cache import pages
from ds4mlx.cache.pages import PAGE

FIRST = {"rows": random.Random(0).randbytes(5 * PAGE + 7), "text": b"a secret", "nothing": b""}
SECOND = {"rows": FIRST["rows"][: 3 * PAGE] + random.Random(1).randbytes(4 * PAGE), "text": b"other", "nothing": b""}


@pytest.fixture
def path(tmp_path):
    pages.write(tmp_path / "new" / "file", FIRST.items())
    return tmp_path / "new" / "file"


def read(path, names=FIRST):
    with pages.reading(path) as file:
        return {name: bytes(file.read(name)) for name in names}


def test_any_run_of_saves_reads_back_and_stays_a_safetensors_file(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "PAGE", 64)  # so that the directory is a tree of several levels
    draw, strings, path = random.Random(0), {}, tmp_path / "file"
    for _ in range(40):
        name, more = draw.choice("abc"), draw.choice([0, 1, 63, 64, 65, 2000])
        kept = strings.get(name, b"")[: draw.choice([None, None, draw.randrange(500)])]
        strings[name] = kept + draw.choice([bytes, draw.randbytes])(more)
        pages.write(path, strings.items())
        assert read(path, strings) == strings
        with safe_open(path, "np") as file:
            assert file.metadata()["version"] == "1" and file.get_tensor("pages").shape[1] == 64


def test_freed_pages_are_wiped_and_used_again(path):
    pages.write(path, SECOND.items())
    assert b"a secret" not in path.read_bytes()
    size = path.stat().st_size
    for turn in range(10):
        pages.write(path, (SECOND | {"text": bytes([turn])}).items())
        assert path.stat().st_size <= size
    for _ in range(2):
        pages.write(path, [("text", os.urandom(9))])
    assert path.stat().st_size < 5 * PAGE


def test_files_and_new_folders_are_private(path):
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]


def killed_save(path, writes):
    write = pages._Save._write

    def fatal(save, offset, data):
        nonlocal writes
        writes -= 1
        write(save, offset, data[: 1000 if writes < 0 else None])
        save._file.flush()
        if writes < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    pages._Save._write = fatal
    pages.write(path, SECOND.items())


def in_a_child(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    return child


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_in_any_write_leaves_one_save_or_the_other(path):
    outcomes = []
    for writes in range(9):
        (child := in_a_child(killed_save, path, writes)).join()
        assert child.exitcode == -signal.SIGKILL
        outcomes.append([FIRST, SECOND].index(read(path)))
        path.unlink()
        pages.write(path, FIRST.items())
    assert outcomes == [0] * 6 + [1] * 3
    in_a_child(killed_save, path.with_name("first"), 2).join()
    assert not path.with_name("first").exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_writers_and_a_reader_never_see_a_mixture(path):
    writers = [in_a_child(lambda s=s: [pages.write(path, s.items()) for _ in range(10)]) for s in (FIRST, SECOND)]
    while any(writer.is_alive() for writer in writers):
        assert read(path) in (FIRST, SECOND)
    assert [writer.exitcode for writer in writers] == [0, 0]


def test_a_changed_byte_or_a_cut_is_never_read_as_something_else(path):
    whole, draw = path.read_bytes(), random.Random(0)
    header = whole.index(b'"pages"')
    for place in [*range(header), *draw.sample(range(4096, len(whole)), 40)]:
        for damaged in whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]:
            path.write_bytes(damaged)
            try:
                assert read(path) == FIRST  # a few of the header's bytes, such as the format's name, bear on no string
            except SessionFileError as error:
                assert str(path) in str(error)


@pytest.mark.parametrize("content", [b"", b"text", b"\x02\0\0\0\0\0\0\0{}", b"\x02\0\0\0\0\0\0\0[]"])
def test_another_kind_of_file_is_named_and_can_be_saved_over(path, content):
    path.write_bytes(content)
    with pytest.raises(SessionFileError, match="not a saved session"):
        read(path)
    pages.write(path, FIRST.items())
    assert read(path) == FIRST


def test_a_later_version_asks_for_an_upgrade(path):
    path.write_bytes(path.read_bytes().replace(b'"version": "1"', b'"version": "2"'))
    with pytest.raises(SessionFileError, match=r"version 2 .* Upgrade"):
        read(path)


def test_paths_that_cannot_be_files(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    for bad in pipe, path.parent, path / "below":
        for action in read, lambda bad: pages.write(bad, FIRST.items()):
            with pytest.raises(SessionFileError, match=str(bad)):
                action(bad)
