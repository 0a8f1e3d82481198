"""Models that mlx-vlm has converted."""

import re

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx import CheckpointError
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.tools.evaluate import evaluate
from tests.checkpoint.editing import INDEX, all_values, edited_tensors, released_values

PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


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
def test_its_layout_loads(scratch_copy, packing):
    held = restate(scratch_copy, **packing)
    weights = Weights(Checkpoint(scratch_copy))
    loaded = all_values(weights)
    assert loaded.keys() == held.keys() and weights.checkpoint.config.draft is None
    for name, values in held.items():
        np.testing.assert_allclose(loaded[name], values, rtol=1e-6, atol=1e-7, err_msg=name)
    assert weights.array("layers.0.hc_attn_fn").dtype == mx.float32


def test_deepseeks_names_with_affine_weights_and_a_drafter_run(scratch_copy):
    """The form of mlx-community's 2-bit model: every expert by itself, and all but the gates and norms requantized."""
    with edited_tensors(scratch_copy) as tensors:
        for name in [*(name.removesuffix(".scale") for name in tensors if name.endswith(".scale")), "embed", "head"]:
            parts = mx.quantize(mx.array(released_values(tensors, name)).astype(mx.bfloat16), 32, 2)
            tensors.pop(f"{name}.scale", None)
            for suffix, dtype, part in zip(("weight", "scales", "biases"), ("U32", "BF16", "BF16"), parts, strict=True):
                tensors[f"{name}.{suffix}"] = dtype, part.shape, bytes(part)
    with ds4mlx.load(scratch_copy) as engine:
        plain, drafted = (ds4mlx.generate(engine, [5, 6], max_tokens=4, seed=0, draft=d) for d in (False, True))
    assert plain.token_ids == drafted.token_ids and drafted.stats.drafted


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
