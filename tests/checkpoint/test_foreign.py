"""Models that other programs have converted."""

import re
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import ds4mlx
from ds4mlx import CheckpointError
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.releases import V41_FIELDS
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.tools.evaluate import evaluate
from tests.checkpoint.editing import INDEX, all_values, edited_json, edited_tensors
from tests.checkpoint.layouts import PROJECTIONS, V4_LAYOUTS, V41_LAYOUTS, write_both
from tests.checkpoint.small import small_config
from tests.hub.mock import MODEL
from tests.support.make_checkpoint import make_checkpoint

LAYOUTS = V41_LAYOUTS | V4_LAYOUTS


def restate(folder, **packing):
    """Rewrites a checkpoint in mlx-vlm's layout, and returns the values that it then holds."""
    checkpoint, tensors, held = Checkpoint(folder), {}, {}
    for name, values in all_values(Weights(checkpoint)).items():
        if name.startswith("mtp."):
            continue
        theirs = re.sub(r"w\d$", lambda match: PROJECTIONS[match[0]], name.replace(".experts.", ".switch_mlp."))
        theirs = "language_model." + ("embed_tokens" if name == "embed" else theirs)
        array = mx.array(values).astype(mx.bfloat16)
        if name.endswith("wo_a"):
            array = array.reshape(checkpoint.config.o_groups, -1, array.shape[-1])
        if name in checkpoint.arrays:
            tensors[theirs] = array
        else:
            parts = mx.quantize(array, **packing)
            tensors |= {f"{theirs}.{s}": part for s, part in zip(("weight", "scales", "biases"), parts, strict=False)}
            wide = [part.astype(mx.float32) if part.dtype == mx.bfloat16 else part for part in parts]
            array = mx.dequantize(*wide, **packing, dtype=mx.float32)
        held[name] = np.array(array.astype(mx.float32)).reshape(values.shape)
    for path in [*folder.glob("*.safetensors"), folder / INDEX]:
        path.unlink()
    mx.save_safetensors(folder / "model.safetensors", tensors)
    return held


@pytest.mark.parametrize("packing", [{"group_size": 32, "bits": 4}, {"group_size": 32, "bits": 5}, {"mode": "mxfp4"}])
def test_mlx_vlms_layout_loads(scratch_copy, packing):
    held = restate(scratch_copy, **packing)
    weights = Weights(Checkpoint(scratch_copy))
    loaded = all_values(weights)
    assert loaded.keys() == held.keys() and weights.checkpoint.config.draft is None
    for name, values in held.items():
        np.testing.assert_allclose(loaded[name], values, rtol=1e-6, atol=1e-7, err_msg=name)
    assert weights.array("layers.0.hc_attn_fn").dtype == mx.float32


def logits(folder):
    with ds4mlx.load(folder, dtype="float32") as engine:
        return engine.session().logits(list(range(20, 24)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_published_layout_gives_the_logits_of_the_same_values_in_ours(request, name, tmp_path, caplog):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    write_both(request.getfixturevalue("v4_tiny" if name in V4_LAYOUTS else "small"), LAYOUTS[name], ours, theirs)
    assert mx.array_equal(logits(theirs), logits(ours))
    with Checkpoint(ours) as expected, Checkpoint(theirs) as found:
        assert found.identity == expected.identity  # which covers the drafter too
        assert bool(found.config.draft) == (LAYOUTS[name].drafter is not None)
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Engram in a subfolder", "the drafter in a subfolder"])
def test_subfolders_are_downloaded_and_run_with_drafts_and_streamed_experts(hub, small, tmp_path, name):
    write_both(small, LAYOUTS[name], tmp_path / "ours", tmp_path / "theirs")
    hub.publish(tmp_path / "theirs")
    options = {"max_tokens": 3, "seed": 0}
    with ds4mlx.load(tmp_path / "ours") as ours, ds4mlx.load(MODEL, expert_slots=4) as theirs:
        reply = ds4mlx.generate(theirs, [5, 6], draft=True, **options)
        assert reply.token_ids == ds4mlx.generate(ours, [5, 6], draft=False, **options).token_ids
    assert reply.stats.drafted


def test_an_incomplete_drafter_is_left_out_with_a_warning(small, scratch_copy, caplog):
    with edited_tensors(scratch_copy) as tensors:
        del tensors["mtp.0.ffn.experts.1.w2.weight"]
    assert mx.array_equal(logits(scratch_copy), logits(small))
    (warning,) = caplog.messages
    assert "left out" in warning and "mtp.0.ffn.experts.1.w2" in warning
    assert Checkpoint(scratch_copy).config.draft is None


@pytest.mark.parametrize("key", ["rope_scaling", "compress_rope_theta", "swiglu_limit", "hc_sinkhorn_iters"])
def test_a_lost_setting_gets_the_releases_value_and_is_named(scratch_copy, caplog, key):
    with edited_json(scratch_copy / "config.json") as config:
        config["text_config"][key] = V41_FIELDS[key]
    expected = Checkpoint(scratch_copy).config
    with edited_json(scratch_copy / "config.json") as config:
        del config["text_config"][key]
    assert Checkpoint(scratch_copy).config == expected
    (warning,) = caplog.messages
    assert f"lacks {key}" in warning


def test_a_model_without_its_engram_tables_is_refused_in_one_line(small, tmp_path):
    write_both(small, LAYOUTS["Engram in a subfolder"], tmp_path / "ours", tmp_path / "theirs")
    shutil.rmtree(tmp_path / "theirs" / "engram")
    with pytest.raises(CheckpointError, match=r"\A.* has no Engram tables.*\Z"):
        Checkpoint(tmp_path / "theirs")


def test_a_packing_that_we_lack_is_named(scratch_copy):
    restate(scratch_copy, mode="nvfp4")
    with pytest.raises(CheckpointError, match=r"holds embed as 'U32' .320, 8. with 'U8' .320, 4."):
        Checkpoint(scratch_copy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "limit"), [({}, 0.005), ({"quantize": True, "q_bits": 8, "q_group_size": 32}, 0.02)]
)
def test_what_mlx_vlm_itself_writes_loads(small, tmp_path, options, limit):
    pytest.importorskip("mlx_vlm", reason="the peers extra is not installed")
    from mlx_vlm.convert import convert

    convert(str(small), str(tmp_path / "theirs"), **options)
    ours, theirs = (all_values(Weights(Checkpoint(folder))) for folder in (small, tmp_path / "theirs"))
    assert theirs.keys() == {name for name in ours if not name.startswith("mtp.")}
    for name, values in theirs.items():
        assert np.linalg.norm(values - ours[name]) <= limit * np.linalg.norm(ours[name]), name
    assert evaluate(tmp_path / "theirs", "Rivers run down to the sea.", small, dtype="float32").against.kl < 0.05
    with ds4mlx.load(tmp_path / "theirs") as engine:
        assert ds4mlx.generate(engine, "Hello", max_tokens=2, seed=0).token_ids


@pytest.mark.slow
def test_what_mlx_vlm_itself_writes_of_v4_holds_the_same_values(v4_tiny, tmp_path):
    pytest.importorskip("mlx_vlm", reason="the peers extra is not installed")
    from mlx_vlm.convert import convert

    convert(str(v4_tiny), str(tmp_path / "theirs"))
    ours, theirs = (all_values(Weights(Checkpoint(folder))) for folder in (v4_tiny, tmp_path / "theirs"))
    assert theirs.keys() == {name for name in ours if not name.startswith("mtp.")}
    for name, values in theirs.items():
        np.testing.assert_allclose(values, ours[name], rtol=2**-8, err_msg=name)  # it narrows some to bfloat16


def test_what_mlx_lm_itself_writes_gives_the_same_logits(tmp_path):
    """It refuses a model with Engram, so this one has none."""
    make_checkpoint(small_config(engram_layer_ids=[]), tmp_path / "ours")
    mlx_lm.convert(str(tmp_path / "ours"), str(tmp_path / "theirs"))
    assert mx.array_equal(logits(tmp_path / "theirs"), logits(tmp_path / "ours"))
