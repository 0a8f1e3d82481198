"""Nothing is lost or redone, whenever a conversion stops, and nothing else is touched."""

import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from ds4mlx import CheckpointError, DownloadError, InputError, ResourceError, convert
from ds4mlx.checkpoint import integrity
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.hub import ModelRef, resolve
from tests.checkpoint.small import small_config
from tests.hub.mock import MODEL
from tests.support.make_checkpoint import make_checkpoint

ENGRAM, SOURCE_ENGRAM = "engram-1.safetensors", "model-00008-of-00008.safetensors"
WRITES = ("mkdir", "pwrite", "fsync", "replace", "link", "rmdir")


def contents(folder, pattern="**/*"):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.glob(pattern)}


def stamps(folder, pattern="*"):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob(pattern)}


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def before_each_write(patch, action, every=1):
    """Calls `action` before each call that changes the disk, but for data only before one in `every`."""
    state = SimpleNamespace(data=0, busy=False)

    def watched(name, original):
        def call(*arguments, **options):
            state.data += name == "pwrite"
            is_idle = name == "mkdir" and Path(arguments[0]).is_dir()
            if not (state.busy or is_idle) and (name != "pwrite" or state.data % every == 0):
                state.busy = True
                action()
                state.busy = False
            return original(*arguments, **options)

        return call

    for name in WRITES:
        patch.setattr(os, name, watched(name, getattr(os, name)))


def finish(source, out, expected, **options):
    with pytest.raises(CheckpointError):
        Checkpoint(out)
    finished = stamps(out, "*.safetensors")
    convert(source, out, **options)
    assert contents(out) == expected and finished.items() <= stamps(out).items()
    shutil.rmtree(out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "every"),
    [({"recipe": "q8"}, 40), ({"recipe": "q2", "engram_bits": 4}, 3)],
)
def test_a_kill_at_any_write_is_resumed_to_the_same_bytes(small, tmp_path, options, every):
    out, states = tmp_path / "out", {}
    out.mkdir()

    def keep_state():  # what a kill would leave is the folder as it stands; a half-written file's bytes are never read
        names = frozenset(out.rglob("*")), len(integrity.read_checksums(out))
        if names not in states:
            states[names] = shutil.copytree(out, tmp_path / str(len(states)))

    with pytest.MonkeyPatch.context() as patch:
        before_each_write(patch, keep_state, every)
        convert(small, out, **options)
    assert len(states) > 30
    for state in states.values():
        finish(small, state, contents(out), **options)


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_a_full_disk_at_any_write_is_resumed_to_the_same_bytes(small, tmp_path, stride):
    writes = []
    with pytest.MonkeyPatch.context() as patch:
        before_each_write(patch, lambda: writes.append(1), every=10)
        convert(small, tmp_path / "whole")
    for room in range(0, len(writes), stride):
        left = iter(range(room))

        def spend(left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with pytest.MonkeyPatch.context() as patch:
            before_each_write(patch, spend, every=10)
            try:
                convert(small, tmp_path / "out")
            except ResourceError as error:
                assert "No space left" in str(error) and not list(tmp_path.rglob("*.partial"))
            else:  # only the link failed, and the table was copied instead
                (tmp_path / "out" / "config.json").rename(tmp_path / "out" / "conversion.json")
        finish(small, tmp_path / "out", contents(tmp_path / "whole"))


def test_shards_appear_as_they_finish_and_the_folder_says_that_it_is_unfinished(small, tmp_path):
    counts = set()

    def look(stage, done, total):
        counts.add(len(list(tmp_path.glob("*.safetensors"))))
        if done == total:
            with pytest.raises(CheckpointError, match="unfinished conversion"):
                Checkpoint(tmp_path)
            with pytest.raises(InputError, match="Another conversion"):
                convert(small, tmp_path)

    assert convert(small, tmp_path, progress=look).shards == 8 and counts == set(range(8))


def test_a_rerun_does_nothing_but_replace_what_was_lost(small, tmp_path):
    convert(small, tmp_path, "q8")
    before, expected = stamps(tmp_path), contents(tmp_path)
    again = convert(small, tmp_path, "q8")
    assert stamps(tmp_path) == before and again.shards_to_write == 0 and "dense" in again.errors
    os.truncate(tmp_path / "model-00002-of-00006.safetensors", 100)
    assert convert(small, tmp_path, "q8").shards_to_write == 1 and contents(tmp_path) == expected
    (tmp_path / "tokenizer.json").unlink()
    assert convert(small, tmp_path, "q8").shards_to_write == 0 and contents(tmp_path) == expected


def test_other_folders_are_never_touched(small, scratch_copy, tmp_path):
    convert(small, tmp_path / "native")
    make_checkpoint(small_config(), tmp_path / "retrained", seed=1)
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "config.json").write_text("mine")
    (tmp_path / "alias").symlink_to(scratch_copy)
    before = contents(tmp_path)
    for source, out, recipe, words in [
        (scratch_copy, scratch_copy, "q8", "the source's folder"),
        (scratch_copy, tmp_path / "alias" / "q8", "q8", "the source's folder"),
        (small, scratch_copy, "q8", "other files"),
        (small, tmp_path / "papers", "q8", "other files"),
        (small, tmp_path / "papers" / "config.json", "q8", "not a folder"),
        (small, tmp_path / "native", "q8", "differs in recipe"),
        (tmp_path / "retrained", tmp_path / "native", "native", "differs in source"),
    ]:
        with pytest.raises(InputError, match=words):
            convert(source, out, recipe)
    assert contents(tmp_path) == before


def test_a_folder_that_the_finder_has_shown_is_empty(small, tmp_path):
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    convert(small, tmp_path)
    assert Checkpoint(tmp_path).identity == Checkpoint(small).identity


def test_engram_is_linked_where_it_can_be_and_outlives_the_source(scratch_copy, tmp_path, monkeypatch):
    before = contents(scratch_copy), stamps(scratch_copy)
    convert(scratch_copy, tmp_path / "linked")
    assert (tmp_path / "linked" / ENGRAM).samefile(scratch_copy / SOURCE_ENGRAM)

    def refuse(*_):
        raise OSError(errno.ENOTSUP, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    convert(scratch_copy, tmp_path / "copied")
    assert (contents(scratch_copy), stamps(scratch_copy)) == before
    shutil.rmtree(scratch_copy)
    assert contents(tmp_path / "linked") == contents(tmp_path / "copied")


def test_space_is_checked_first_and_a_dry_run_writes_nothing(small, tmp_path, monkeypatch):
    out = tmp_path / "new" / "out"
    needed = convert(small, out, "q3", dry_run=True).needed_bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed - 1))
    with pytest.raises(ResourceError, match=r"needs .* free"):
        convert(small, out, "q3")
    assert not list(tmp_path.iterdir())
    monkeypatch.undo()
    convert(small, out, "q3")
    written = sum(path.stat().st_size for path in out.glob("*.safetensors") if path.name != ENGRAM)
    assert needed == pytest.approx(written, rel=1e-3)  # the exceptions of packed scales are estimated


@pytest.mark.parametrize("engram_bits", [8, 4])
def test_from_the_hub_one_source_shard_is_on_disk_at_a_time(hub, small, tmp_path, engram_bits):
    commit, out, held, used = hub.publish(small), tmp_path / "out", [], []
    needed = convert(MODEL, out, "q8", engram_bits=engram_bits, dry_run=True).needed_bytes
    assert not hub.downloads

    def look(*_):
        held.append(len(list((out / ".converting" / "source").glob("*.safetensors"))))
        used.append(disk_bytes(out))

    convert(MODEL, out, "q8", engram_bits=engram_bits, progress=look)
    convert(small, tmp_path / "local", "q8", engram_bits=engram_bits)
    assert contents(out, "*.safetensors") == contents(tmp_path / "local", "*.safetensors")
    assert max(held) == 1 and max(used) == pytest.approx(needed, abs=10_000)
    assert set(hub.downloads.values()) == {1} and not (tmp_path / "hub-cache").exists()
    assert f"`{MODEL}` at `{commit}`" in (out / "README.md").read_text()


def test_a_dropped_download_resumes_at_its_own_commit(hub, small, tmp_path, impatient):
    hub.publish(small)
    convert(MODEL, tmp_path / "whole")
    hub.downloads.clear()
    hub.dropping = {"model-00005-of-00008.safetensors"}
    with pytest.raises(DownloadError, match="model-00005"):
        convert(MODEL, tmp_path / "out")
    hub.dropping = set()
    make_checkpoint(small_config(), tmp_path / "retrained", seed=1)
    hub.publish(tmp_path / "retrained")
    finish(MODEL, tmp_path / "out", contents(tmp_path / "whole"))
    assert [name for name, count in hub.downloads.items() if count > 1] == ["model-00005-of-00008.safetensors"]


def test_a_hub_model_that_is_already_here_is_not_fetched_again(hub, small, tmp_path):
    hub.publish(small)
    with pytest.raises(InputError, match="download it first"):
        convert(MODEL, tmp_path / "out", "q2", calibration_text="Hello")
    folder, requests = resolve(ModelRef(MODEL)).folder, hub.requests
    convert(MODEL, tmp_path / "out")
    assert hub.requests == requests and not (tmp_path / "out" / ENGRAM).is_symlink()
    assert (tmp_path / "out" / ENGRAM).samefile(folder / SOURCE_ENGRAM)
