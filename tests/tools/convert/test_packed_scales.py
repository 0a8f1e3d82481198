"""Conversions pack the scales of FP4 experts without loss, whatever those scales are."""

import json
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.engine import warmup
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.metal.ops.experts import EXPERT_DOWN
from ds4mlx.tools.convert.recipe import Recipe
from tests.checkpoint.editing import edited_tensors, read_tensors
from tests.checkpoint.small import small_config
from tests.support.make_checkpoint import make_checkpoint
from tests.tools.convert.test_recipes import changed, values
from tests.tools.convert.test_running import run, same

TABLE = "layers.{}.ffn.experts.w2.scale_exceptions"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A model whose w2 has 26 scales a row. In layer 0 all of them pack, in layer 1 all but two, and in 2 none."""
    folder = tmp_path_factory.mktemp("planted")
    make_checkpoint(small_config(moe_intermediate_size=832), folder)
    random = np.random.default_rng(0)
    with edited_tensors(folder) as tensors:
        for layer, expert in np.ndindex(3, 4):
            name = f"layers.{layer}.ffn.experts.{expert}.w2.scale"
            scales = random.integers(119, 121, (64, 26), np.uint8)
            if layer == 1 and expert in (1, 3):
                scales[63, 8 * expert + 1] = 123
            if layer == 2:
                scales[:, ::2] -= 4
            tensors[name] = *tensors[name][:2], scales.tobytes()
    return folder


@pytest.fixture(scope="module")
def conversion(planted, tmp_path_factory):
    return ds4mlx.convert(planted, tmp_path_factory.mktemp("packed"))


def packed_layers(folder):
    return {name for name, layer in Checkpoint(folder).experts.items() if all(m.form.packed for m in layer[0])}


def test_exceptions_are_exact_and_counted(planted, conversion):
    tensors = read_tensors(conversion.out)
    assert not changed(values(planted), values(conversion.out)) and len(packed_layers(conversion.out)) == 4
    assert [tensors[TABLE.format(layer)][1] for layer in range(3)] == [[1, 24], [2, 24], [4 * 64 * 2, 24]]
    index = json.loads((conversion.out / "model.safetensors.index.json").read_text())
    total = sum(len(data) for *_, data in tensors.values())
    assert index["metadata"]["total_size"] == sum(after for _, after in conversion.sizes.values()) == total
    in_tables = sum(len(data) for name, (*_, data) in tensors.items() if name.endswith("scale_exceptions"))
    assert Footprint.of(Checkpoint(conversion.out)).runtime == Footprint.of(Checkpoint(planted)).runtime + in_tables


@pytest.mark.parametrize("slots", [None, 3], ids=["resident", "streamed"])
def test_the_bits_are_the_releases(planted, conversion, slots):
    assert same(run(conversion.out, expert_slots=slots), run(planted))


@pytest.mark.slow
def test_the_bits_are_the_releases_on_the_kernels(planted, conversion, gpu):
    def logits(folder, **options):
        with ds4mlx.load(folder, kernels="metal", **options) as engine:
            session = engine.session()
            return mx.concatenate([session.logits(list(range(5, 15))), session.logits([7])])

    expected = logits(planted)
    assert mx.array_equal(logits(conversion.out), expected)
    assert mx.array_equal(logits(conversion.out, expert_slots=3), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("warms_up")
def test_a_mac_checks_and_tunes_the_kernels_in_a_cache_that_layers_share(mac, small, tmp_path, monkeypatch):
    collect = warmup.collect_calls
    monkeypatch.setattr(warmup, "collect_calls", lambda *args: [c for c in collect(*args) if c.op is EXPERT_DOWN][:1])
    monkeypatch.setattr(warmup, "_model_runs", lambda _: [])
    monkeypatch.setattr("ds4mlx.metal.tuning.trials._MOST_TRIALS", 1)
    monkeypatch.setattr("ds4mlx.metal.tuning.tuner.LEAST_BYTES", 0)
    with ds4mlx.load(ds4mlx.convert(small, tmp_path).out, expert_slots=3) as engine:
        ops = engine._executor.runner.model.ops
        assert not ops.dropped and any("packed mxfp4" in job for job in ops.choices)


@pytest.mark.parametrize("recipe", ["native", "q2"])
def test_a_packed_model_converts_as_its_source_does(planted, conversion, tmp_path, recipe):
    first, second = (ds4mlx.convert(source, tmp_path / source.name, recipe).out for source in (planted, conversion.out))
    assert read_tensors(first) == read_tensors(second)


def test_a_damaged_table_is_written_again(small, tmp_path):
    ds4mlx.convert(small, tmp_path)
    path = Checkpoint(tmp_path).experts["layers.1.ffn.experts"][0].w3.exceptions.shard.path
    whole = path.read_bytes()
    path.write_bytes(whole[:-24])
    assert ds4mlx.convert(small, tmp_path).shards_to_write == 1 and path.read_bytes() == whole


@pytest.mark.parametrize("name", [TABLE.format(1), "layers.1.ffn.experts.2.w2.packed_scales"])
def test_a_missing_tensor_is_named(small, tmp_path, name):
    ds4mlx.convert(small, tmp_path)
    with edited_tensors(tmp_path) as tensors:
        del tensors[name]
    with pytest.raises(ds4mlx.CheckpointError, match=f"lacks the tensor {name}"):
        Checkpoint(tmp_path)


def test_a_conversion_that_was_begun_in_format_1_ends_in_it(planted, conversion, tmp_path, monkeypatch):
    def interrupt(stage, done, total):
        if stage == "Converting" and done > total / 2:
            raise KeyboardInterrupt

    named = Recipe.named
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recipe, "named", lambda *args: replace(named(*args), packs_scales=False))
        ds4mlx.convert(planted, tmp_path, progress=interrupt)
    with pytest.raises(ds4mlx.InputError, match="was not begun from"):
        ds4mlx.convert(conversion.out, tmp_path)
    resumed = ds4mlx.convert(planted, tmp_path)
    assert 0 < resumed.shards_to_write < resumed.shards - 1
    assert json.loads((tmp_path / "config.json").read_text())["ds4mlx"]["format"] == 1
    assert not packed_layers(tmp_path) and not changed(values(planted), values(tmp_path))


def test_scales_that_one_table_might_not_hold_stay_as_they_are(small, tmp_path, monkeypatch):
    monkeypatch.setattr("ds4mlx.tools.convert.recipe.MAX_EXCEPTIONS", 2 * 64)
    assert packed_layers(ds4mlx.convert(small, tmp_path).out) == {"mtp.0.ffn.experts"}


@pytest.mark.slow
def test_the_release_has_experts_of_17_9_mb(hollow, tmp_path):
    before, after = ds4mlx.convert(hollow, tmp_path, dry_run=True).sizes["experts"]
    assert before == 15_360 * 18_800_640 and after / 15_360 == pytest.approx(17.9e6, abs=5e3)
