"""What DeepSeek's reference computes on v4-tiny. These ids do flip a few roundings, so the limits are on quantiles."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.layers.batch import Batch, Span
from ds4mlx.layers.indexer import SharedKV
from ds4mlx.quant.rows import unpack
from tests.goldens import V4, V4_IDS, feed, golden, relative, stop_rounding, worst

LAYERS, DSPARK = golden("v4-tiny-golden/layers_f32"), golden("v4-tiny-golden/dspark_f32")


@pytest.fixture(scope="module")
def engine(v4_tiny):
    with ds4mlx.load(v4_tiny, dtype="float32", kernels="ops") as engine:
        yield engine


def check_logits(logits):
    """Of the first positions, or of all. The 128th and the 256th close a ratio-128 group, and must see it."""
    errors = np.array(relative(logits, V4["logits"][: len(logits)]))
    assert np.median(errors) <= 1e-2
    assert np.quantile(errors, 0.9) <= 2e-2
    assert (errors[127::128] <= 0.1).all()


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([3, 1, 122, 6], id="past the first group of 128"),
        pytest.param([3, 1, 9, 2, 110, 6, 8, 37, 79, 1, 1, 43], id="chunks that split groups", marks=pytest.mark.slow),
        pytest.param([300], id="one shot", marks=pytest.mark.slow),
        pytest.param([1] * 300, id="token by token", marks=pytest.mark.slow),
    ],
)
def test_logits(engine, sizes):
    check_logits(feed(engine.session(), V4_IDS, sizes))


@pytest.mark.slow
def test_logits_without_rounding(v4_tiny, monkeypatch):
    stop_rounding(monkeypatch)
    expected = golden("v4-tiny-golden/golden_unrounded_f32")
    with ds4mlx.load(v4_tiny, dtype="float32", kernels="ops") as engine:
        logits = feed(engine.session(), expected["input_ids"].tolist(), [126, 5, 122, 1, 1, 1, 44])
    assert np.quantile(relative(logits, expected["logits"]), 0.99) <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("draft", [False, True])
def test_greedy_continuation(engine, draft):
    reply = ds4mlx.generate(engine, V4_IDS, temperature=0, max_tokens=24, draft=draft)
    assert reply.token_ids == V4["greedy_ids"].tolist()
    assert (reply.stats.accepted > 0) == draft


@pytest.mark.parametrize("layer", [1, 2], ids=["ratio 4", "ratio 128"])
def test_attention(engine, layer):
    expected = {name.split(".")[-1]: array for name, array in LAYERS.items() if name.startswith(f"layers.{layer}.")}
    cache = engine._executor.runner.new_cache(engine.plan.context)
    cache.reserve(300)
    state, shared = cache.layers[layer], SharedKV()
    attn = engine._executor.runner.model.layers[layer].attn
    output = attn(expected["attn_in"], Batch([Span(V4_IDS, 0)]), [state], [shared], keep=300)
    errors = relative(output, expected["attn_out"])
    assert mx.median(errors) <= 3e-3
    assert errors.max() <= 2e-2
    for table, name in zip(state.tables, ("compressed_rows", "index_keys"), strict=False):
        assert mx.median(relative(unpack(table.data[: 300 // table.ratio], table.format), expected[name])) <= 3e-3
    if "index_picks" in expected:
        assert mx.array_equal(shared.topk_indices, expected["index_picks"])


@pytest.mark.parametrize("layer", [0, 3], ids=["by token id", "by score"])
def test_experts(engine, layer):
    ffn = engine._executor.runner.model.layers[layer].ffn
    routing = ffn.route(LAYERS[f"layers.{layer}.ffn_in"], *ffn.gate.inputs(Batch([Span(V4_IDS[:40], 0)])))
    assert relative(ffn.experts(*routing), LAYERS[f"layers.{layer}.ffn_out"]).max() <= 1e-4


def check_drafts(engine, count=17):
    """The drafter alone, fed the golden's taps."""
    runner, cache = engine._executor.runner, engine._executor.runner.new_cache(engine.plan.context)
    cache.tokens = DSPARK["input_ids"].tolist()
    for i, position in enumerate(DSPARK["positions"].tolist()[:count]):
        taps = mx.split(DSPARK["target_hidden"][cache.length : position + 1], 3, axis=1)
        batch = Batch([Span(cache.tokens[cache.length : position + 1], cache.length)])
        runner.drafter.observe(taps, batch, [cache.layers[runner.depth :]])
        cache.set_length(position + 1)
        draft = runner.draft(cache)
        assert draft.tokens.tolist() == DSPARK["draft_ids"][i].tolist()
        assert relative(draft.logits, DSPARK["draft_logits"][i]).max() <= 5e-3
        assert worst(draft.confidence, DSPARK["confidence"][i]) <= 2e-2


def test_drafts(engine):
    check_drafts(engine)


def test_the_drafter_is_given_the_layers_outputs(engine, monkeypatch):
    seen = []
    monkeypatch.setattr(engine._executor.runner.drafter, "observe", lambda taps, *_: seen.append(list(taps)))
    engine.session().logits(V4_IDS[:20])
    assert mx.median(relative(mx.concatenate(seen[-1], axis=1), DSPARK["target_hidden"][:20])) <= 1e-2


def test_the_original_release_runs_without_drafts(engine, v4_tiny, tmp_path):
    """It has the same backbone, no DSpark keys, and a one-token predictor as `mtp.0`, which is passed over."""
    folder = shutil.copytree(v4_tiny, tmp_path / "original", copy_function=shutil.copyfile)
    config = {
        key: value for key, value in json.loads((folder / "config.json").read_text()).items() if "dspark" not in key
    }
    (folder / "config.json").write_text(json.dumps(config | {"compress_ratios": [0, 4, 128, 4, 0]}))
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for shard in {shard for name, shard in index["weight_map"].items() if name.startswith("mtp.")}:
        (folder / shard).unlink()
    predictor = {f"mtp.0.{name}.weight": mx.ones(128, mx.bfloat16) for name in ("enorm", "hnorm", "e_proj", "h_proj")}
    mx.save_safetensors(str(folder / "mtp.safetensors"), predictor)
    index["weight_map"] = {name: shard for name, shard in index["weight_map"].items() if not name.startswith("mtp.")}
    index["weight_map"] |= dict.fromkeys(predictor, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    expected = ds4mlx.generate(engine, V4_IDS[:10], seed=0, max_tokens=3, draft=False)
    with ds4mlx.load(folder, dtype="float32", kernels="ops") as original:
        for draft in True, "auto":
            reply = ds4mlx.generate(original, V4_IDS[:10], seed=0, max_tokens=3, draft=draft)
            assert (reply.token_ids, reply.stats.drafted) == (expected.token_ids, 0)
