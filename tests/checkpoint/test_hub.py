import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from ds4mlx import CheckpointError, DownloadError, InputError, ResourceError
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.hub import catalog, pending, resolve
from tests.checkpoint.editing import edited_json
from tests.checkpoint.hub_mock import MODEL

VISION, SHARD = "model-00001-of-00008.safetensors", "model-00005-of-00008.safetensors"


def test_a_download_is_sized_first_and_takes_only_what_is_needed(hub, small, tmp_path):
    hub.publish(small, **{"modeling.py": b"raise SystemExit", "paper.pdf": b"%PDF", "inference/config.json": b"{}"})
    needed = {path.name: path.stat().st_size for path in small.iterdir() if path.name != VISION}
    download = pending(MODEL, download_dir=tmp_path / "disk")
    assert download.total_bytes == download.missing_bytes == sum(needed.values())
    assert not hub.downloads and not (tmp_path / "disk").exists()

    reports = []
    folder = resolve(MODEL, None, tmp_path / "disk", lambda *report: reports.append(report))
    assert folder.is_relative_to((tmp_path / "disk").resolve())
    assert hub.downloads == dict.fromkeys(needed, 1)
    assert Checkpoint(folder).identity == Checkpoint(small).identity
    assert reports == sorted(reports) and len(set(reports)) > 8
    assert reports[-1] == ("Downloading", download.total_bytes, download.total_bytes)


def test_a_finished_download_needs_no_network(hub, small, tmp_path):
    commit = hub.publish(small)
    folder, requests = resolve(MODEL), hub.requests
    assert resolve(MODEL) == resolve(MODEL, commit) == resolve(MODEL, "main", tmp_path / "another") == folder
    assert pending(MODEL) is None and catalog(MODEL).files.path == folder
    assert hub.requests == requests


def test_a_revision_is_honoured(hub, small):
    old = hub.publish(small, LICENSE=b"old")
    hub.publish(small, LICENSE=b"new")
    assert (resolve(MODEL, old) / "LICENSE").read_text() == "old"
    assert (resolve(MODEL) / "LICENSE").read_text() == "new"
    with pytest.raises(DownloadError, match="no such revision"):
        resolve(MODEL, "v9")
    with pytest.raises(InputError, match="only to a Hub id"):
        resolve(small, "main")


def test_a_dropped_download_loses_one_file_even_if_main_moves(hub, small):
    hub.publish(small)
    hub.dropping = {SHARD}
    with pytest.raises(DownloadError, match=f"{SHARD} stopped"):
        resolve(MODEL)
    hub.dropping = set()
    hub.publish(small, **{"README.md": b"edited"})
    later = sum(path.stat().st_size for path in small.glob("model-*") if path.name >= SHARD)
    assert later <= pending(MODEL).missing_bytes < later + 100_000
    assert Checkpoint(resolve(MODEL)).identity == Checkpoint(small).identity
    assert set(hub.downloads.values()) == {1}


@pytest.mark.parametrize("ranges", [True, False])
def test_the_catalog_of_a_hub_model_is_the_local_one(hub, small, ranges, monkeypatch):
    monkeypatch.setattr("ds4mlx.checkpoint.repository._FIRST_BYTES", 100)
    hub.publish(small)
    hub.honours_ranges = ranges
    remote, local = catalog(MODEL), catalog(small)
    assert remote.config == local.config and remote.file_bytes == local.file_bytes
    assert [(t.shard.path.name, *t[1:]) for t in remote.tensors()] == [
        (t.shard.path.name, *t[1:]) for t in local.tensors()
    ]
    assert not hub.downloads


def test_too_little_space_is_refused_before_the_download(hub, small, monkeypatch):
    hub.publish(small)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ResourceError, match=r"needs .* free.*--download-dir"):
        resolve(MODEL)
    assert not hub.downloads


def test_a_model_that_would_not_load_is_refused_before_the_download(hub, scratch_copy):
    with edited_json(scratch_copy / "config.json") as config:
        config["text_config"]["q_lora_rank"] = 64
    hub.publish(scratch_copy)
    with pytest.raises(CheckpointError, match=f"{MODEL}/model-00003"):
        resolve(MODEL)
    (scratch_copy / "tokenizer.json").unlink()
    hub.publish(scratch_copy)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing"):
        resolve(MODEL)
    assert not hub.downloads


@pytest.mark.parametrize("typo", ["tiny", "./a/b", "/a/b", "~/no such", "a/b/c", "models/tiny", "a/b--c", Path("a/b")])
def test_a_mistyped_path_never_reaches_the_network(hub, tmp_path, monkeypatch, typo):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="There is no folder"):
        Checkpoint(resolve(typo))
    assert not hub.requests


def test_what_may_be_either_a_path_or_an_id_is_explained_as_both(hub):
    with pytest.raises(CheckpointError, match="no folder modles/tiny, and no model of that name on the Hub"):
        resolve("modles/tiny")
    hub.reachable = False
    with pytest.raises(DownloadError, match="no folder modles/tiny, and the Hub cannot be reached"):
        resolve("modles/tiny")
