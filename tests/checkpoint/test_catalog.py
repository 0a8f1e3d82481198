import shutil

import pytest

from ds4mlx import CheckpointError
from ds4mlx.checkpoint.checkpoint import Checkpoint
from tests.checkpoint.editing import edited_json, edited_tensors, read_tensors
from tests.checkpoint.small import small_config
from tests.support.make_checkpoint import make_checkpoint


@pytest.mark.parametrize("model", ["v41_tiny", "v4_tiny"])
def test_every_tensor_of_the_text_model_is_placed_once(model, request):
    folder = request.getfixturevalue(model)
    text = [
        t for name, t in read_tensors(folder).items() if not any(w in name for w in ("vision", "align", "image", "_vl"))
    ]
    placed = list(Checkpoint(folder).tensors())
    assert len({(tensor.shard, tensor.offset) for tensor in placed}) == len(placed) == len(text)
    assert sum(tensor.nbytes for tensor in placed) == sum(len(data) for *_, data in text)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("q_lora_rank", 64, "holds layers.0.attn.wq_a as 'F8_E4M3' .32, 64."),
        ("n_routed_experts", 5, "holds layers.0.ffn.gate as"),
        ("engram_layer_ids", [], "holds 'layers.1.engram.embed.scale', one of 6 tensors"),
        ("engram_layer_ids", [2], "lacks the tensor layers.2.engram.embed.weight"),
    ],
)
def test_a_config_of_another_model_is_refused(scratch_copy, key, value, words):
    with edited_json(scratch_copy / "config.json") as config:
        config["text_config"][key] = value
    with pytest.raises(CheckpointError, match=words):
        Checkpoint(scratch_copy)


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("layers.2.ffn.experts.3.w2.scale", "F8_E8M0", [2, 64]),
        ("layers.2.ffn.experts.3.w2.weight", "F8_E4M3", [64, 32]),
        ("layers.0.attn.wkv.weight", "I8", [64, 64]),
        ("layers.0.attn.wkv.weight", "F8_E5M2", [64, 64]),
        ("layers.0.attn.wkv.scale", "F32", [1, 1]),
        ("layers.0.attn.attn_sink", "I32", [2]),
        ("head.weight", "BF16", [64, 320]),
        ("head.weight", "BF16", [320 * 64]),
    ],
)
def test_the_right_bytes_in_the_wrong_form_are_refused(scratch_copy, name, dtype, shape):
    with edited_tensors(scratch_copy) as tensors:
        tensors[name] = dtype, shape, tensors[name][2]
    with pytest.raises(
        CheckpointError, match=f"model.safetensors holds {name.removesuffix('.weight').removesuffix('.scale')}"
    ):
        Checkpoint(scratch_copy)


def test_a_foreign_layout_is_named_in_one_line(scratch_copy):
    with edited_tensors(scratch_copy) as tensors:
        for name in list(tensors):
            tensors[f"transformer.{name}"] = tensors.pop(name)
    with pytest.raises(CheckpointError, match=r"another program's layout, with tensors such as 'transformer\."):
        Checkpoint(scratch_copy)


def test_shards_that_we_do_not_use_need_not_be_there(scratch_copy):
    (scratch_copy / "model-00001-of-00008.safetensors").unlink()  # the vision tower
    assert Checkpoint(scratch_copy).config.draft


def test_a_model_stripped_of_its_drafter_opens_without_one(scratch_copy):
    with edited_tensors(scratch_copy) as tensors:
        for name in [name for name in tensors if name.startswith("mtp.")]:
            del tensors[name]
    assert Checkpoint(scratch_copy).config.draft is None


def test_the_original_v4s_one_token_predictor_is_ignored(v4_tiny, tmp_path):
    folder = shutil.copytree(v4_tiny, tmp_path / "original")
    with edited_json(folder / "config.json") as config:
        del config["dspark_block_size"]
    with edited_tensors(folder) as tensors:
        tensors["mtp.0.e_proj.weight"] = tensors.pop("mtp.0.main_proj.weight")
    checkpoint = Checkpoint(folder)
    assert checkpoint.config.draft is None and not any(name.startswith("mtp") for name in checkpoint.schema)


def test_a_later_format_asks_for_an_upgrade(scratch_copy):
    with edited_json(scratch_copy / "config.json") as config:
        config["ds4mlx"] = {"format": 3}
    with pytest.raises(CheckpointError, match=r"format 3.*Upgrade"):
        Checkpoint(scratch_copy)


def test_identity_follows_the_weights_and_not_the_files(small, scratch_copy, tmp_path):
    with edited_tensors(scratch_copy):
        pass
    make_checkpoint(small_config(), tmp_path / "retrained", seed=1)
    assert (
        Checkpoint(scratch_copy).identity == Checkpoint(small).identity != Checkpoint(tmp_path / "retrained").identity
    )
