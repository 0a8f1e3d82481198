"""Two layers as wide as the release's, with few experts and a small vocabulary: kernels = plain ops."""

import json

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.checkpoint.releases import V41_FIELDS
from tests.goldens import DATA, feed, relative
from tests.support.make_checkpoint import make_checkpoint

SMALLER = {
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "compress_ratios": [2, 1],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1],
    "candidate_source_layer_id": 1,
    "index_topk": 4,
    "engram_layer_ids": [1],
    "engram_vocab_size": 1000,
    "engram_max_ngram_size": 2,
    "engram_n_heads": 1,
    "num_nextn_predict_layers": 0,
    "dspark_target_layer_ids": [],
}


@pytest.mark.slow
def test_prefill_and_decode_agree_with_the_plain_ops(request, tmp_path, monkeypatch):
    for module in "tiles", "ops.matmul":  # a CPU would take minutes for prefill's padding
        monkeypatch.setattr(f"ds4mlx.metal.{module}.ROW_TILE", 2)
    config = json.loads((DATA / "deep-narrow.json").read_text())
    config["text_config"] |= V41_FIELDS | SMALLER
    make_checkpoint(config, tmp_path)

    def logits(**options):
        with ds4mlx.load(tmp_path, **options) as engine:
            result = feed(engine.session(), list(range(20, 30)), [9, 1])
            mx.eval(result)
        return result

    exact = logits(kernels="ops", dtype="float32")
    plain = relative(logits(kernels="ops"), exact)
    mac = request.getfixturevalue("mac")
    errors = relative(logits(kernels="metal"), exact)  # "auto" would tune, on timings that mean nothing here
    # The kernels may lose about as much to bfloat16 as the plain ops do. A near tie in a top-k can cost one token more.
    assert mx.median(errors) <= 1.5 * mx.median(plain) <= 0.05
    assert errors[-1] <= 2 * mx.maximum(mx.median(plain), plain[-1])
    assert errors.max() <= 0.15
    kernels = {name.rpartition("_")[0] for name in mac.built}
    assert kernels >= {"attend", "engram_gate", "expert_down", "hc_input", "index_scores", "linear", "route", "top_k"}
