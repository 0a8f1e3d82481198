"""`pull`, `list` and `rm`, as a user runs them."""

import io
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

import ds4mlx
from ds4mlx.cli import main
from ds4mlx.hub import ModelRef, resolve
from tests.hub.mock import MODEL

OTHER = "someone/fine-tune"
SHARD = "model-00005-of-00008.safetensors"


@pytest.fixture(autouse=True)
def published(hub, small):
    hub.publish(small, **{"README.md": b"A card.", "inference/model.py": b"pass"})
    hub.publish(small, OTHER)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hub-cache"


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command, and returns all that it printed. With `typed`, it has a terminal."""

    def run(*arguments, status=0, typed=None):
        keyboard = io.StringIO(typed)
        keyboard.isatty = lambda: typed is not None
        monkeypatch.setattr("sys.stdin", keyboard)
        result = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert result == status, printed
        return printed

    return run


def listed(run, field="state"):
    return {model["name"]: model[field] for model in json.loads(run("list", "--json"))["models"]}


def test_a_model_is_partial_until_a_pull_finishes_it(hub, run, impatient, monkeypatch):
    assert "no models" in run("list")
    hub.dropping.add(SHARD)
    assert SHARD in run("pull", MODEL, status=1)
    assert listed(run) == {MODEL: "partial"}
    hub.dropping.clear()
    assert "has been downloaded" in run("pull", f"https://huggingface.co/{MODEL}/tree/main")
    assert "is up to date" in run("pull", MODEL)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert listed(run) == {MODEL: "whole"}  # though the repository has other files
    assert listed(run, "size")[MODEL] == pytest.approx(
        sum(f.stat().st_size for f in resolve(ModelRef(MODEL)).folder.iterdir()), abs=40
    )
    assert "no update was looked for" in run("pull", MODEL)


def test_rm_asks_first_and_deletes_only_that_model(run):
    run("pull", MODEL)
    run("pull", OTHER)
    assert "--yes" in run("rm", MODEL, status=1)
    assert "Nothing was deleted" in run("rm", MODEL, status=1, typed="\n")
    assert listed(run).keys() == {MODEL, OTHER}
    run("rm", MODEL, typed="y\n")
    assert listed(run) == {OTHER: "whole"}


def test_rm_refuses_a_folder_that_ds4mlx_did_not_make(run, scratch_copy):
    assert "not a model that was downloaded or converted" in run("rm", scratch_copy, "--yes", status=1)
    assert (scratch_copy / SHARD).exists()


def test_a_pull_to_a_folder_is_found_by_name_and_rm_keeps_the_users_files(hub, run, small, tmp_path):
    folder = tmp_path / "other disk" / "model"
    run("pull", MODEL, "--to", folder)
    assert (folder / SHARD).read_bytes() == (small / SHARD).read_bytes()
    assert not list(folder.rglob("*.incomplete"))
    requests = hub.requests
    assert resolve(ModelRef(MODEL)).folder == folder
    assert hub.requests == requests

    (folder / "notes.txt").write_text("Mine.")
    assert "were kept" in run("rm", MODEL, "--yes")
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    assert not listed(run)


def test_a_record_of_format_1_is_read(run, tmp_path, scratch_copy):
    shutil.copy(Path(__file__).parents[2] / "data" / "formats" / "download-1.json", scratch_copy / "download.json")
    assert f"Deleted {MODEL}" in run("rm", scratch_copy, "--yes")
    assert not (scratch_copy / "config.json").exists()


def test_a_conversion_is_listed_and_deleted_without_its_source(run, small, tmp_path):
    out = tmp_path / "out"
    run("convert", small, out)
    assert listed(run) == {str(out): "converted"}
    run("rm", out, "--yes")
    assert not out.exists()
    ds4mlx.load(small).close()


def test_rm_frees_the_hubs_shared_store_of_what_no_other_model_uses(run, cache):
    run("pull", MODEL)
    run("pull", OTHER)
    sizes = listed(run, "size")
    blobs = [
        shard.resolve() for model in (MODEL, OTHER) for shard in resolve(ModelRef(model)).folder.glob("*.safetensors")
    ]
    own = (resolve(ModelRef(MODEL)).folder / SHARD).resolve()
    for blob in blobs:
        xet_hash = "0" * 64 if blob == own else blob.name
        size = blob.stat().st_size
        assert publish_blob_to_shared_store(blob_path=str(blob), xet_hash=xet_hash, cache_dir=cache, expected_size=size)
    assert listed(run, "size") == sizes

    stored = own.resolve()
    run("rm", MODEL, "--yes")
    assert not stored.exists()
    assert listed(run) == {OTHER: "whole"}
    assert listed(run, "size") == {OTHER: sizes[OTHER]}


@pytest.mark.parametrize("linked", ["", "models--someone--tiny-model", "models--someone--tiny-model/blobs"])
def test_an_unplugged_disk_is_named_and_nothing_is_fetched(hub, run, cache, tmp_path, linked):
    run("pull", MODEL)
    disk = tmp_path / "disk"
    disk.mkdir()
    (cache / linked).rename(disk / "models")
    (cache / linked).symlink_to(disk / "models")
    disk.rename(tmp_path / "in a drawer")
    hub.sent.clear()

    assert "whole" not in listed(run).values()
    assert str(disk) in run("pull", MODEL, status=1)
    with pytest.raises(ds4mlx.DownloadError, match=str(disk)):
        ds4mlx.load(MODEL)
    assert not hub.sent

    (tmp_path / "in a drawer").rename(disk)
    assert listed(run) == {MODEL: "whole"}
