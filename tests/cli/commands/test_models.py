"""`pull`, `list` and `rm`, as a user runs them."""

import io
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

import ds4mlx
from ds4mlx.cli import main
from ds4mlx.files import exclusive
from ds4mlx.hub import ModelRef, default_model, remember_model, resolve
from ds4mlx.hub.names import RELEASES
from ds4mlx.preferences import remember
from tests.goldens import DATA
from tests.hub.mock import MODEL

FORMATS = DATA / "formats"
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
    shutil.copy(FORMATS / "download-1.json", scratch_copy / "download.json")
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


def damage(path, *, silently=False):
    """Flips a bit of a file. A failing disk does that silently, without changing the file's time."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if silently else 10**9)))


@pytest.fixture(params=["cache", "cache without links", "folder"])
def pulled(request, run, hub, tmp_path, monkeypatch):
    """The folder of a downloaded model, in each kind of store."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", request.param == "cache without links")
    run("pull", MODEL, *(["--to", tmp_path / "folder"] if request.param == "folder" else []))
    hub.downloads.clear()
    return resolve(ModelRef(MODEL)).folder


@pytest.mark.parametrize("name", [SHARD, "config.json", "model.safetensors.index.json"])
def test_pull_replaces_a_file_that_was_overwritten(hub, run, small, pulled, name):
    damage(pulled / name)
    run("pull", MODEL)
    assert list(hub.downloads) == [name] and (pulled / name).read_bytes() == (small / name).read_bytes()


@pytest.mark.parametrize("by_path", [False, True])
def test_verify_finds_silent_damage_and_stays_on_its_commit(hub, run, small, pulled, by_path):
    damage(pulled / SHARD, silently=True)
    hub.publish(small, **{SHARD: b"of a later commit"})
    assert "intact" in run("pull", "--verify", pulled if by_path else MODEL)
    assert list(hub.downloads) == [SHARD] and (pulled / SHARD).read_bytes() == (small / SHARD).read_bytes()
    assert resolve(ModelRef(MODEL)).folder == pulled


def test_a_checked_file_is_not_read_again(run, pulled, monkeypatch):
    run("pull", MODEL)
    monkeypatch.delattr("ds4mlx.checkpoint.integrity._Hashing")
    assert "is up to date" in run("pull", MODEL)


def test_the_remedy_that_an_error_names_works(run, small, hub):
    run("pull", MODEL)
    shard = resolve(ModelRef(MODEL)).folder / SHARD
    with shard.open("r+b") as file:
        file.write(b"\xff" * 12)
    with pytest.raises(ds4mlx.CheckpointError) as caught:
        ds4mlx.load(MODEL)
    run(*shlex.split(str(caught.value).split("`")[1])[1:])
    ds4mlx.load(MODEL).close()


def test_a_damaged_blob_is_not_linked_again(run, small):
    run("pull", MODEL)
    shard = resolve(ModelRef(MODEL)).folder / SHARD
    damage(shard)
    shard.unlink()
    run("pull", MODEL)
    assert shard.read_bytes() == (small / SHARD).read_bytes()


def test_an_intact_model_is_verified_offline_and_a_folder_without_hashes_is_not_passed(run, hub, small):
    run("pull", MODEL)
    hub.reachable = False
    assert "is intact." in run("pull", "--verify", MODEL)
    assert "no record" in run("pull", "--verify", small, status=1)


@pytest.mark.parametrize("silently", [False, True])
def test_only_the_damaged_shard_of_a_conversion_is_written_again(run, small, tmp_path, silently):
    out = tmp_path / "out"
    run("convert", small, out)
    shard = out / "model-00002-of-00006.safetensors"
    right = shard.read_bytes()
    damage(shard, silently=silently)
    if silently:
        assert shard.name in run("pull", "--verify", out, status=1)
    assert json.loads(run("convert", small, out, "--json"))["shards_to_write"] == 1
    assert shard.read_bytes() == right and "is intact" in run("pull", "--verify", out)


def test_a_damaged_source_is_not_converted_even_through_a_link(run, small, tmp_path):
    run("pull", MODEL)
    out = tmp_path / "out"
    run("convert", MODEL, out)
    damage(out / "engram-1.safetensors", silently=True)  # which is the source's file too
    run("pull", "--verify", out, status=1)
    assert "model-00008-of-00008.safetensors is damaged" in run("convert", MODEL, out, status=1)
    run("pull", "--verify", MODEL)
    run("convert", MODEL, out)
    assert (out / "engram-1.safetensors").read_bytes() == (small / "model-00008-of-00008.safetensors").read_bytes()


def test_a_second_copy_is_made_from_the_first_but_for_its_damaged_files(hub, run, small, tmp_path):
    run("pull", MODEL)
    damage(resolve(ModelRef(MODEL)).folder / SHARD, silently=True)
    hub.downloads.clear()
    assert "add --mirror" in run("pull", MODEL, "--to", tmp_path / "second")
    assert list(hub.downloads) == [SHARD]
    assert all((tmp_path / "second" / file.name).read_bytes() == file.read_bytes() for file in small.iterdir())


def test_a_mirror_has_only_the_experts_and_is_not_hashed_at_the_start(hub, run, small, tmp_path):
    run("pull", MODEL)
    hub.downloads.clear()
    mirror = tmp_path / "mirror"
    assert f"--mirror {mirror}" in run("pull", MODEL, "--to", mirror, "--mirror")
    assert not hub.downloads and not (mirror / "model-00008-of-00008.safetensors").exists()
    assert sorted(model["state"] for model in json.loads(run("list", "--json"))["models"]) == ["mirror", "whole"]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("ds4mlx.checkpoint.integrity._Hashing")
        ds4mlx.load(MODEL, expert_slots=4, mirrors=[mirror]).close()
    damage(mirror / SHARD, silently=True)
    run("pull", "--verify", mirror)
    assert (mirror / SHARD).read_bytes() == (small / SHARD).read_bytes()
    assert not (mirror / "model-00008-of-00008.safetensors").exists()


def test_a_whole_copy_is_not_cut_down_to_a_mirror(run, tmp_path):
    run("pull", MODEL, "--to", tmp_path / "copy")
    run("pull", MODEL, "--to", tmp_path / "copy", "--mirror")
    assert listed(run) == {MODEL: "whole"}


def test_rm_keeps_the_users_files_in_every_store(run, pulled):
    own = [pulled / "notes.txt", pulled / "chat.safetensors", pulled / "q2" / "config.json"]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("Mine.")
    assert "were kept" in run("rm", MODEL, "--yes")
    assert sorted(path for path in pulled.rglob("*") if not path.is_dir()) == sorted(own)
    assert not listed(run) and not any(pulled.parent.parent.glob("blobs/*"))


def test_rm_keeps_the_disk_that_an_entry_links_to_and_what_other_programs_fetched(run, cache, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    cache.mkdir()
    (cache / "models--someone--tiny-model").symlink_to(disk)
    run("pull", MODEL)
    (disk / "thesis.txt").write_text("Mine.")
    card = Path(hf_hub_download(MODEL, "README.md"))
    run("rm", MODEL, "--yes")
    assert (disk / "thesis.txt").exists() and card.read_text() == "A card."
    assert len(list(disk.glob("blobs/*"))) == 1 and not listed(run)


def test_rm_leaves_no_trace_of_a_partial_download_or_of_the_hubs_own(hub, run, cache, impatient):
    hub.dropping.add(SHARD)
    run("pull", MODEL, status=1)
    hub.dropping.clear()
    snapshot_download(OTHER)
    for model in MODEL, OTHER:
        run("rm", model, "--yes")
    assert not list(cache.glob("models--*"))


@pytest.mark.parametrize("has_all_checksums", [True, False])
def test_rm_of_a_conversion_goes_by_its_record(run, small, tmp_path, has_all_checksums):
    out = tmp_path / "out"
    if has_all_checksums:
        run("convert", small, out)
    else:
        shutil.copytree(FORMATS / "converted-1", out)
        (out / "SHA256SUMS").write_text(f"{'0' * 64}  model-00001-of-00006.safetensors\n")  # of one mended shard
    own = {"engram-notes.safetensors", "model-old-of-mine.safetensors"}
    for name in own:
        (out / name).write_text("Mine.")
    run("rm", out, "--yes")
    assert {path.name for path in out.iterdir()} == own


def test_a_deleted_model_is_no_longer_the_default(run, small, tmp_path):
    out = tmp_path / "disk" / "out"
    run("convert", small, out)
    remember_model(ModelRef(out))
    run("rm", out, "--yes")
    assert resolve(default_model()).is_demo


@pytest.mark.parametrize("silently", [False, True])
def test_weights_that_are_known_to_be_damaged_never_answer(run, hub, impatient, silently):
    run("pull", MODEL)
    damage(resolve(ModelRef(MODEL)).folder / SHARD, silently=silently)
    if silently:
        hub.reachable = False
        run("pull", "--verify", MODEL, status=1)
        hub.reachable = True
    with pytest.raises(ds4mlx.CheckpointError, match=f"{SHARD} is damaged.*pull --verify"):
        ds4mlx.load(MODEL)
    run("pull", "--verify", MODEL)
    ds4mlx.load(MODEL).close()


def test_a_first_start_hashes_nothing(monkeypatch):
    monkeypatch.delattr("ds4mlx.checkpoint.integrity._Hashing")
    ds4mlx.load(FORMATS / "converted-2").close()


def test_pull_updates_the_copy_that_commands_use(run, hub, small, tmp_path):
    run("pull", MODEL)
    assert f"ds4mlx chat {tmp_path / 'second'}" in run("pull", MODEL, "--to", tmp_path / "second")
    hub.publish(small, LICENSE=b"new")
    assert f"ds4mlx chat {MODEL}" in run("pull", MODEL)
    assert (resolve(ModelRef(MODEL)).folder / "LICENSE").read_text() == "new"


def test_another_revision_does_not_replace_the_one_in_a_folder(run, hub, small, tmp_path):
    old = hub.publish(small, LICENSE=b"old")
    hub.publish(small, LICENSE=b"new")
    run("pull", MODEL, "--to", tmp_path / "folder")
    assert (resolve(ModelRef(MODEL, old)).folder / "LICENSE").read_text() == "old"
    assert (tmp_path / "folder" / "LICENSE").read_text() == "new"


def test_a_mirror_is_of_the_release_and_the_commit_that_are_here(run, hub, small, tmp_path):
    current, older, _ = RELEASES["v4.1"]
    hub.publish(small, older)
    run("pull", older)
    for model in current, older:
        hub.publish(small, model, **{SHARD: (small / SHARD).read_bytes()[:-1] + b"\x01"})
    hub.downloads.clear()
    run("pull", "v4.1", "--to", tmp_path / "mirror", "--mirror")
    assert not hub.downloads and (tmp_path / "mirror" / SHARD).read_bytes() == (small / SHARD).read_bytes()


@pytest.mark.parametrize("commands", [("pull", "rm"), (None, "pull")], ids=["source deleted", "source downloaded"])
def test_the_same_command_mends_a_conversion_wherever_its_source_is_now(run, hub, small, tmp_path, commands):
    before, after = commands
    out = tmp_path / "out"
    if before:
        run(before, MODEL)
    run("convert", MODEL, out)
    run(after, MODEL, "--yes")
    hub.publish(small, LICENSE=b"of a later commit")
    shard = out / "model-00002-of-00006.safetensors"
    right = shard.read_bytes()
    damage(shard)
    run("convert", MODEL, out)
    assert shard.read_bytes() == right and not (out / "LICENSE").exists()
    assert f"a conversion of {MODEL}@" in run("convert", OTHER, out, status=1)


def test_a_conversions_config_is_verified_and_its_edited_card_is_kept(run, small, tmp_path):
    out = tmp_path / "out"
    run("convert", small, out)
    right = (out / "config.json").read_text()
    (out / "config.json").write_text(right.replace('"rope_theta": 1', '"rope_theta": 3'))
    (out / "README.md").write_text("Mine.")
    assert "config.json" in run("pull", "--verify", out, status=1)
    run("convert", small, out)
    assert (out / "config.json").read_text() == right
    run("rm", out, "--yes")
    assert {path.name: path.read_text() for path in out.iterdir()} == {"README.md": "Mine."}


def test_rm_keeps_a_downloaded_file_that_the_user_has_edited(run, tmp_path):
    run("pull", MODEL, "--to", tmp_path / "folder")
    (tmp_path / "folder" / "tokenizer_config.json").write_text("Mine.")
    run("rm", MODEL, "--yes")
    assert [path.name for path in (tmp_path / "folder").iterdir()] == ["tokenizer_config.json"]


def test_rm_waits_for_no_conversion_and_takes_nothing_from_it(run, tmp_path):
    out = shutil.copytree(FORMATS / "converted-2", tmp_path / "out")
    with exclusive(out):
        assert "A conversion is writing" in run("rm", out, "--yes", status=1)
    assert "is intact" in run("pull", "--verify", out)


def test_rm_forgets_a_chosen_cache_that_is_gone(run, tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "unplugged")
    remember("download_dirs", [str(link / "models")])
    assert "not there now" in run("pull", MODEL, status=1)
    run("rm", link / "models", "--yes")
    run("pull", MODEL)
    assert listed(run) == {MODEL: "whole"}
