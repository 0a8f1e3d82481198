"""Conversions and downloads keep what images need, and add only that to a folder that lacks it."""

import pytest

from ds4mlx import DownloadError, ResourceError, convert
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.files import VISION_SHARD
from ds4mlx.cli import main
from ds4mlx.hub import ModelRef, resolve
from tests.checkpoint.editing import INDEX, edited_json, read_shard, read_tensors
from tests.hub.mock import MODEL
from tests.tools.convert.test_output import contents, stamps

TOWER = "model-00001-of-00008.safetensors"


def remove_vision(out):
    """Leaves a conversion as version 0.1 wrote it."""
    (out / VISION_SHARD).unlink()
    with edited_json(out / "config.json") as config:
        del config["vision_config"]
    with edited_json(out / INDEX) as index:
        index["weight_map"] = {name: shard for name, shard in index["weight_map"].items() if shard != VISION_SHARD}
    assert not Checkpoint(out).vision


def test_a_conversion_holds_the_sources_bytes(small, tmp_path):
    convert(small, tmp_path, "q8")
    held = read_shard(tmp_path / VISION_SHARD)
    assert held.items() <= read_tensors(small).items()
    assert held.keys() == Checkpoint(small).vision.keys() >= {"layers.2.ffn.gate.bias_vl", "image_start"}
    assert Checkpoint(tmp_path).config.vision == Checkpoint(small).config.vision


def test_a_rerun_adds_only_the_tower_and_a_failed_one_leaves_the_model_usable(small, tmp_path, monkeypatch):
    convert(small, tmp_path)
    expected = contents(tmp_path)
    remove_vision(tmp_path)
    identity = Checkpoint(tmp_path).identity
    before = stamps(tmp_path, "*.safetensors")

    def unplugged(*_):
        raise OSError("the disk has gone")

    with monkeypatch.context() as patch, pytest.raises(ResourceError):
        patch.setattr("ds4mlx.tools.convert.conversion._describe", unplugged)  # once the tower is written
        convert(small, tmp_path)
    assert Checkpoint(tmp_path).identity == identity

    convert(small, tmp_path)
    assert contents(tmp_path) == expected
    assert before.items() <= stamps(tmp_path).items()
    assert Checkpoint(tmp_path).identity == identity


def test_from_the_hub_no_layer_is_fetched_again(hub, small, tmp_path):
    out = tmp_path / "out"
    hub.publish(small)
    convert(MODEL, out)
    expected = contents(out)
    remove_vision(out)
    hub.downloads.clear()
    assert convert(MODEL, out).shards_to_write == 1
    assert contents(out) == expected
    assert list(hub.downloads) == [TOWER]


def test_a_download_without_the_tower_gets_it_from_pull_and_then_so_does_its_conversion(hub, small, tmp_path, caplog):
    hub.publish(small)
    folder = resolve(ModelRef(MODEL)).folder
    (folder / TOWER).resolve().unlink()
    (folder / TOWER).unlink()
    convert(MODEL, tmp_path / "out")
    assert "`ds4mlx pull` fetches the tower" in caplog.text
    assert not Checkpoint(tmp_path / "out").vision

    hub.downloads.clear()
    assert main(["pull", MODEL]) == 0
    assert list(hub.downloads) == [TOWER]
    assert convert(MODEL, tmp_path / "out").shards_to_write == 1
    assert Checkpoint(tmp_path / "out").vision


def test_from_the_hub_the_tower_is_taken_from_checked_files(hub, small, tmp_path, monkeypatch):
    hub.publish(small)
    monkeypatch.delattr("ds4mlx.hub.Repository.read_tensor")
    convert(MODEL, tmp_path / "out")
    assert read_shard(tmp_path / "out" / VISION_SHARD).items() <= read_tensors(small).items()


def test_a_wrong_byte_in_a_range_is_refused(hub, small, tmp_path):
    hub.publish(small)
    convert(MODEL, tmp_path / "out")
    remove_vision(tmp_path / "out")
    tensor = Checkpoint(small).vision["layers.2.ffn.gate.bias_vl"]
    replies = [b"\xff" * tensor.nbytes]
    hub.intercept = lambda request: request.start == tensor.offset and replies and request.reply(200, {}, replies.pop())
    with pytest.raises(DownloadError, match="arrived damaged"):
        convert(MODEL, tmp_path / "out")
