"""What each recipe does to the weights, and how the output is laid out."""

import json
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from safetensors import safe_open

from ds4mlx import CheckpointError, InputError, convert
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.shard import coalesce
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.quant.matrix import FP4, FP8, Format
from ds4mlx.tools.convert import shard_writer as transcriber
from ds4mlx.tools.convert.calibration import Calibration, importance
from tests.checkpoint.editing import all_values, edited_tensors, widen
from tests.checkpoint.small import small_config
from tests.support.make_checkpoint import make_checkpoint

TABLE = "layers.1.engram.embed"


def values(folder):
    with Checkpoint(folder) as checkpoint:
        return all_values(Weights(checkpoint))


def changed(before, after):
    assert before.keys() == after.keys()
    return {name for name in before if not np.array_equal(before[name], after[name])}


def error(before, after, names):
    return sum(np.square(after[n] - before[n]).sum() for n in names) / sum(np.square(before[n]).sum() for n in names)


@pytest.mark.parametrize("model", ["small", "v4_tiny"])
def test_native_changes_no_value(model, request, tmp_path):
    source = request.getfixturevalue(model)
    assert convert(source, tmp_path).errors == {}
    assert not changed(values(source), values(tmp_path))
    assert Checkpoint(tmp_path).identity == Checkpoint(source).identity


@pytest.mark.parametrize(("recipe", "bits", "limit"), [("q8", 4, None), ("q3", 3, 0.035), ("q2", 2, 0.13)])
def test_a_recipe_changes_what_it_says_by_as_much_as_it_says(small, tmp_path, recipe, bits, limit):
    conversion = convert(small, tmp_path, recipe)
    before, after, checkpoint = values(small), values(tmp_path), Checkpoint(tmp_path)
    experts = {name for name in before if name.startswith("layers.") and ".experts." in name} if limit else set()
    assert changed(before, after) == {"embed", "head", *experts}
    assert checkpoint.experts["layers.0.ffn.experts"][0].w2.format.bits == bits
    assert checkpoint.experts["mtp.0.ffn.experts"][0].w2.format == FP4
    assert conversion.errors["dense"] == pytest.approx(error(before, after, ["embed", "head"]), rel=1e-3)
    assert conversion.errors["dense"] < 4e-5
    if limit:
        assert limit > conversion.errors["experts"] == pytest.approx(error(before, after, experts), rel=1e-3)
    card = (tmp_path / "README.md").read_text()
    assert f"`{recipe}`" in card and all(f"{value:.3g}" in card for value in conversion.errors.values())
    held = [*checkpoint.tensors(), *checkpoint.vision.values()]
    assert sum(after for _, after in conversion.sizes.values()) == sum(tensor.nbytes for tensor in held)


@pytest.mark.parametrize(("bits", "limit"), [(6, 6e-4), (4, 9e-3)])
def test_engram_tables_shrink(small, tmp_path, bits, limit):
    conversion = convert(small, tmp_path, engram_bits=bits)
    before, after = values(small), values(tmp_path)
    assert changed(before, after) == {TABLE} and Checkpoint(tmp_path).tables[TABLE].format == Format("affine", bits, 64)
    assert limit > conversion.errors["engram"] == pytest.approx(error(before, after, [TABLE]), rel=1e-3)


def test_the_size_of_a_band_changes_no_value(small, tmp_path, monkeypatch):
    convert(small, tmp_path / "whole", "q8", engram_bits=4)
    monkeypatch.setattr(transcriber, "_BAND", 7000)
    monkeypatch.setattr(transcriber, "PIECE", 3000)
    convert(small, tmp_path / "banded", "q8", engram_bits=4)
    assert not changed(values(tmp_path / "whole"), values(tmp_path / "banded"))


def test_a_bf16_source_is_kept_by_native_and_packed_again_by_the_others(small, scratch_copy, tmp_path):
    widen(scratch_copy)
    convert(scratch_copy, tmp_path / "native")
    convert(scratch_copy, tmp_path / "q8", "q8")
    assert not changed(values(small), values(tmp_path / "native"))
    assert changed(values(small), values(tmp_path / "q8")) == {"embed", "head"}
    packed = Checkpoint(tmp_path / "q8")
    assert packed.matrices["layers.0.attn.wq_a"].format == packed.tables[TABLE].format == FP8
    assert packed.experts["layers.0.ffn.experts"][0].w1.format == FP4
    assert convert(scratch_copy, tmp_path / "q3", "q3").errors["experts"] < 0.035


def test_columns_that_64_does_not_divide_get_groups_of_32(tmp_path):
    make_checkpoint(small_config(moe_intermediate_size=96, n_routed_experts=2), tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "out", "q3")
    assert [m.format.group for m in Checkpoint(tmp_path / "out").experts["layers.0.ffn.experts"][0]] == [64, 32, 64]


def test_weights_that_are_not_finite_are_refused(scratch_copy, tmp_path):
    with edited_tensors(scratch_copy) as tensors:
        dtype, shape, data = tensors["head.weight"]
        tensors["head.weight"] = dtype, shape, b"\xc0\x7f" + data[2:]
    with pytest.raises(CheckpointError, match=r"not finite in head\.weight"):
        convert(scratch_copy, tmp_path / "out", "q8")


def test_the_output_is_standard_aligned_and_one_read_an_expert(small, tmp_path):
    convert(small, tmp_path, "q3", engram_bits=6)
    checkpoint, index = Checkpoint(tmp_path), json.loads((tmp_path / "model.safetensors.index.json").read_text())
    listed = {name: path.name for path in tmp_path.glob("*.safetensors") for name in safe_open(path, "np").keys()}  # noqa: SIM118
    assert listed == index["weight_map"] and not listed[f"{TABLE}.weight"].startswith("model")
    assert all(mx.load(path) for path in tmp_path.glob("model*.safetensors"))
    assert all(tensor.offset % 4 == 0 for tensor in checkpoint.tensors() if tensor.dtype != "U8")
    for layer in checkpoint.experts.values():
        assert layer[0].w1.parts[0].offset % 16384 == 0
        for expert in layer:
            assert len(coalesce(t.into(np.empty(t.nbytes, np.uint8)) for m in expert for t in m.parts)) == 1


@pytest.mark.slow
def test_calibration_lowers_the_error_that_the_text_meets_and_is_measured_once(scratch_copy, tmp_path):
    with edited_tensors(scratch_copy) as tensors:  # as in a trained model, some channels are far larger than others
        for layer in range(3):
            gains = mx.array(np.random.default_rng(layer).lognormal(0, 0.8, 64)).astype(mx.bfloat16)
            tensors[f"layers.{layer}.ffn_norm.weight"] = "BF16", [64], bytes(gains)
    text, stages = "Rivers run down to the sea, and the sea is never full.", []

    def interrupt(stage, done, total):
        if stage == "Converting" and done > total / 2:
            raise KeyboardInterrupt

    guided = partial(convert, scratch_copy, recipe="q2", calibration_text=text)
    with pytest.raises(KeyboardInterrupt):
        guided(tmp_path / "guided", expert_slots=8, progress=interrupt)
    guided(tmp_path / "guided", progress=lambda stage, *_: stages.append(stage))
    guided(tmp_path / "resident")
    convert(scratch_copy, tmp_path / "blind", "q2")
    before, ours, blind = values(scratch_copy), values(tmp_path / "guided"), values(tmp_path / "blind")
    assert set(stages) == {"Converting"} and not changed(ours, values(tmp_path / "resident"))
    measured = importance(scratch_copy, text)
    for projection, inputs in ("w1", "w1"), ("w2", "w2"), ("w3", "w1"):
        name, weight = f"layers.2.ffn.experts.{projection}", measured[f"layers.2.ffn.experts.{inputs}"][:, None]
        lowered, plain = ((np.square(after[name] - before[name]) * weight).sum() for after in (ours, blind))
        assert lowered < (0.95 if inputs == "w2" else 0.9) * plain  # the hidden layer has no such channels


def test_an_expert_that_the_text_never_chose_is_weighted_like_its_layer(tmp_path):
    sums = np.array([[9, 1, 0, 0], [0, 0, 0, 0]], np.float32)
    unseen = Calibration(tmp_path, lambda: {"experts.w1": sums}).of("experts.w1", 1).tolist()
    assert unseen[0] > unseen[1] > unseen[2] == unseen[3] > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"recipe": "q5"}, "no recipe 'q5'"),
        ({"engram_bits": 3}, "8, 6 or 4 bits"),
        ({"recipe": "q2", "fit": "256GB"}, "Leave out"),
        ({"recipe": "q8", "calibration_text": "Hello"}, "q8 has none"),
        ({"recipe": "q2", "calibration_text": " \n"}, "is empty"),
    ],
)
def test_options_that_make_no_sense_are_refused(small, tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        convert(small, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
