"""From a model's name to its folder."""

import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

import ds4mlx
from ds4mlx import CheckpointError, DownloadError, InputError, ResourceError
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.hub import Download, HubModel, ModelRef, catalog, default_model, find, remember_model, resolve
from ds4mlx.hub.names import RELEASES, parse
from ds4mlx.preferences import remember
from tests.checkpoint.editing import edited_json
from tests.hub.mock import MODEL

VISION = "model-00001-of-00008.safetensors"
SHARD = "model-00005-of-00008.safetensors"
CURRENT, OCTOBER, SEPTEMBER = RELEASES["v4.1"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/b", ("a/b", None)),
        (" a/b/ ", ("a/b", None)),
        ("a/b@v1.0", ("a/b", "v1.0")),
        ("a/b@refs/pr/3", ("a/b", "refs/pr/3")),
        ("hf.co/a/b", ("a/b", None)),
        ("hf.co/a/b@dev", ("a/b", "dev")),
        ("hf://a/b", ("a/b", None)),
        ("https://huggingface.co/a/b.1/?library=mlx#card", ("a/b.1", None)),
        ("https://huggingface.co/a/b/tree/dev/encoding", ("a/b", "dev")),
        ("huggingface.co/a/b/tree/refs%2Fpr%2F3", ("a/b", "refs/pr/3")),
        ("https://huggingface.co/a/b/blob/main/config.json", ("a/b", "main")),
        ("V4.1", ("deepseek-ai/DeepSeek-V4.1-Flash-1214", None)),
        ("v4@dev", ("deepseek-ai/DeepSeek-V4-Flash-0731", "dev")),
    ],
)
def test_the_ways_to_name_a_hub_model(text, expected):
    assert parse(text)[:2] == expected


@pytest.mark.parametrize(
    "arguments", [["a/b@../../c"], ["a/b", "/c"], ["a/b@x", "y"], ["https://huggingface.co/datasets/a/b"], [3]]
)
def test_names_that_are_refused(arguments):
    with pytest.raises(InputError):
        parse(*arguments)


def test_a_folder_comes_before_a_short_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("v4.1").mkdir()
    assert parse("v4.1") == Path("v4.1")


def test_a_short_name_uses_an_older_release_that_is_here_and_says_so(hub, small, caplog):
    for model in RELEASES["v4.1"]:
        hub.publish(small, model)
    resolve(ModelRef(SEPTEMBER))
    resolve(ModelRef(OCTOBER))
    requests = hub.requests
    with ds4mlx.load("v4.1") as engine:
        assert engine.name == "DeepSeek-V4.1-Flash-1017" and hub.requests == requests
    (notice,) = [message for message in caplog.messages if message.startswith("Using")]
    assert OCTOBER in notice and "ds4mlx pull v4.1" in notice and CURRENT in notice
    resolve(ModelRef(CURRENT))
    assert resolve(ModelRef("v4.1")).id == CURRENT and caplog.text.count("Using") == 1


def test_a_download_is_sized_first_and_takes_only_the_model(hub, small, tmp_path):
    hub.publish(small, **{"modeling.py": b"raise SystemExit", "paper.pdf": b"%PDF", "inference/config.json": b"{}"})
    needed = {path.name: path.stat().st_size for path in small.iterdir()}
    download = Download.plan(HubModel(MODEL), tmp_path / "disk")
    assert download.total_bytes == download.missing_bytes == sum(needed.values())
    assert not hub.downloads and not (tmp_path / "disk").exists()

    reports = []
    folder = resolve(ModelRef(MODEL, None, tmp_path / "disk"), progress=lambda *report: reports.append(report)).folder
    assert folder.is_relative_to(tmp_path / "disk")
    assert hub.downloads == dict.fromkeys(needed, 1) and VISION in needed
    assert all((folder / name).read_bytes() == (small / name).read_bytes() for name in needed)
    assert reports == sorted(reports) and len(set(reports)) > 8
    assert reports[-1] == ("Downloading", download.total_bytes, download.total_bytes)


def test_a_finished_download_needs_no_network(hub, small, tmp_path):
    commit = hub.publish(small, **{"paper.pdf": b"%PDF"})
    found = resolve(ModelRef(MODEL))
    requests = hub.requests
    (found.folder / VISION).unlink()  # version 0.1 did not fetch it
    assert (
        resolve(ModelRef(MODEL))
        == resolve(ModelRef(f"{MODEL}@{commit}"))
        == resolve(ModelRef(MODEL, "main", tmp_path / "another"))
        == found
    )
    assert catalog(ModelRef(f"{hub.url}/{MODEL}")).files.path == found.folder
    assert hub.requests == requests


def test_the_cache_is_shared_with_huggingface_hub(hub, small):
    hub.publish(small)
    huggingface_hub.hf_hub_download(MODEL, SHARD)
    folder = resolve(ModelRef(MODEL)).folder
    assert SHARD not in hub.downloads
    assert Path(huggingface_hub.snapshot_download(MODEL, local_files_only=True)) == folder
    scan = huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE)
    assert not scan.warnings and not scan.incomplete_files
    assert scan.size_on_disk == sum(path.stat().st_size for path in small.iterdir())


def test_a_snapshot_that_lacks_other_files_opens_offline(hub, small, monkeypatch):
    hub.publish(small, **{"paper.pdf": b"%PDF"})
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=["*.pdf"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    ds4mlx.load(MODEL).close()
    with pytest.raises(DownloadError, match="HF_HUB_OFFLINE"):
        resolve(ModelRef("someone/else"))


def test_a_disk_without_links(hub, small, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS", True)
    hub.publish(small, LICENSE=b"{}", **{"chat_template.jinja": b"{}"})
    folder = resolve(ModelRef(MODEL)).folder
    assert Checkpoint(folder).identity == Checkpoint(small).identity
    assert (folder / "LICENSE").read_bytes() == (folder / "chat_template.jinja").read_bytes() == b"{}"
    assert not any(path.is_symlink() for path in folder.iterdir()) and not any(folder.parents[1].glob("blobs/*"))


def test_a_revision_is_honoured(hub, small):
    old = hub.publish(small, LICENSE=b"old")
    hub.publish(small, LICENSE=b"new")
    assert (resolve(ModelRef(MODEL, old)).folder / "LICENSE").read_text() == "old"
    assert (resolve(ModelRef(MODEL)).folder / "LICENSE").read_text() == "new"
    with pytest.raises(DownloadError, match="no such revision"):
        resolve(ModelRef(MODEL, "v9"))
    with pytest.raises(InputError, match="only to a Hub id"):
        resolve(ModelRef(small, "main"))


def test_a_dropped_download_loses_nothing_even_if_main_moves(hub, small, tmp_path, impatient):
    hub.publish(small)
    hub.dropping = {SHARD}
    with pytest.raises(DownloadError, match=f"{SHARD} stopped"):
        resolve(ModelRef(MODEL))
    (journal,) = tmp_path.rglob("*.journal.incomplete")
    journal.with_name(journal.name.replace("journal", "1a2b3c4d")).write_bytes(b"of a killed `hf download`")
    hub.dropping = set()
    hub.publish(small, **{"README.md": b"edited"})
    later = sum(path.stat().st_size for path in small.glob("model-*") if path.name >= SHARD)
    assert Download.plan(HubModel(MODEL)).missing_bytes == later - (small / SHARD).stat().st_size // 2
    assert Checkpoint(resolve(ModelRef(MODEL)).folder).identity == Checkpoint(small).identity
    assert not list(tmp_path.rglob("*.incomplete"))


def test_two_downloads_at_once_fetch_each_file_once(hub, small):
    hub.publish(small)
    downloads = [Download.plan(HubModel(MODEL)) for _ in range(2)]
    other = threading.Thread(target=downloads[1].run)
    other.start()
    assert Checkpoint(downloads[0].run()).identity == Checkpoint(small).identity
    other.join()
    assert set(hub.downloads.values()) == {1}


def test_the_catalog_of_a_hub_model_is_the_local_one(hub, small, monkeypatch):
    monkeypatch.setattr("ds4mlx.hub.repository._FIRST_BYTES", 100)
    hub.publish(small)
    remote = catalog(ModelRef(MODEL))
    local = catalog(ModelRef(small))
    assert remote.config == local.config and remote.file_bytes == local.file_bytes
    assert [(t.shard.path.name, *t[1:]) for t in remote.tensors()] == [
        (t.shard.path.name, *t[1:]) for t in local.tensors()
    ]
    assert not hub.downloads


def test_too_little_space_is_refused_before_the_download(hub, small, monkeypatch):
    hub.publish(small)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ResourceError, match=r"needs 1.1 MB.* 1.0 kB free.*--download-dir"):
        resolve(ModelRef(MODEL))
    assert not hub.downloads


def test_a_model_that_would_not_load_is_refused_before_the_download(hub, scratch_copy):
    with edited_json(scratch_copy / "config.json") as config:
        config["text_config"]["q_lora_rank"] = 64
    hub.publish(scratch_copy)
    with pytest.raises(CheckpointError, match=f"{MODEL}/model-00003"):
        resolve(ModelRef(MODEL))
    (scratch_copy / "tokenizer.json").unlink()
    hub.publish(scratch_copy)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing"):
        resolve(ModelRef(MODEL))
    assert not hub.downloads


def test_a_listing_cannot_name_a_place_outside_the_cache(hub, small, monkeypatch):
    hub.publish(small)
    entry = hub.entry
    monkeypatch.setattr(hub, "entry", lambda *file: entry(*file) | {"oid": "../../escape"})
    with pytest.raises(DownloadError, match="for a hash"):
        resolve(ModelRef(MODEL))


@pytest.mark.parametrize("typo", ["tiny", "./a/b", "/a/b", "~/no such", "a/b/c", "models/tiny", "a/b--c", Path("a/b")])
def test_a_mistyped_path_never_reaches_the_network(hub, tmp_path, monkeypatch, typo):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="There is no folder"):
        Checkpoint(resolve(ModelRef(typo)).folder)
    assert not hub.requests


def test_what_may_be_either_a_path_or_an_id_is_explained_as_both(hub, impatient):
    with pytest.raises(CheckpointError, match="no folder modles/tiny, and no model of that name on the Hub"):
        resolve(ModelRef("modles/tiny"))
    hub.reachable = False
    with pytest.raises(DownloadError, match="no folder modles/tiny, and the Hub cannot be reached"):
        resolve(ModelRef("modles/tiny"))


def test_the_default_is_the_last_real_model_then_a_downloaded_one_then_the_demo(hub, small, scratch_copy):
    assert resolve(default_model()).is_demo
    for model in MODEL, OCTOBER, SEPTEMBER:
        hub.publish(small, model)
        resolve(ModelRef(model))
    assert default_model().source == OCTOBER
    remember_model(ModelRef(scratch_copy))
    remember_model(ModelRef("demo"))
    assert resolve(default_model()).folder == scratch_copy
    shutil.rmtree(scratch_copy)
    assert default_model().source == OCTOBER


def test_no_other_model_stands_in_for_one_on_an_unplugged_disk(hub, tmp_path):
    remember_model(ModelRef(tmp_path / "disk" / "model"))
    assert default_model().source == str(tmp_path / "disk" / "model")


def test_load_shows_a_download_and_uses_the_chosen_disk(hub, small, tmp_path, capsys, caplog):
    hub.publish(small)
    (tmp_path / "disk").mkdir()
    remember("download_dirs", [str(tmp_path / "disk")])
    ds4mlx.load(MODEL).close()
    assert str(tmp_path / "disk") in caplog.text and "100%" in capsys.readouterr().err
    assert resolve(ModelRef(MODEL)).folder.is_relative_to(tmp_path / "disk")


def test_a_whole_model_opens_offline_after_another_program_has_moved_main(hub, small, monkeypatch):
    first = hub.publish(small)
    resolve(ModelRef(MODEL))
    hub.publish(small, **{"README.md": b"edited"})
    huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert resolve(ModelRef(MODEL)).folder.name == first


def test_another_branch_never_stands_in_for_main(hub, small):
    commit = hub.publish(small)
    entry = resolve(ModelRef(MODEL, commit)).folder.parents[1]
    assert find(ModelRef(MODEL)) is None
    (entry / "refs").mkdir()
    (entry / "refs" / "dev").write_text(commit)
    (entry / "refs" / "main").write_text("f" * 40)
    assert find(ModelRef(MODEL)) is None and find(ModelRef(MODEL, "dev"))


def test_a_small_file_that_is_read_from_the_hub_is_checked(hub, small):
    commit = hub.publish(small)
    hub.models[MODEL][commit]["config.json"] = (small / "config.json").read_bytes().replace(b"1", b"2", 1)
    with pytest.raises(DownloadError, match=r"config\.json arrived damaged"):
        catalog(ModelRef(MODEL))
