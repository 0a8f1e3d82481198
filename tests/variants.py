"""Very small checkpoints of both generations, in sizes and layer schedules unlike the releases'."""

import json

import mlx.core as mx
import numpy as np

from ds4mlx.checkpoint.schema import PROJECTIONS, projection_shapes, schema
from ds4mlx.config import Config
from tests.goldens import DATA
from tests.support.make_checkpoint import make_checkpoint
from tests.support.synthetic.tensors import safetensors_header
from tests.support.synthetic.weights import Weights

_SMALL = {
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_attention_heads": 2,
    "o_groups": 2,
    "o_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "index_n_heads": 4,
    "index_head_dim": 32,
    "index_topk": 4,
    "sliding_window": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "hc_sinkhorn_iters": 2,
    "dspark_markov_rank": 32,
    "dspark_noise_token_id": 295,
}
_V41 = _SMALL | {
    "vocab_size": 320,
    "head_dim": 32,
    "compress_ratios": [2, 1, 1, 0],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1, 2],
    "candidate_source_layer_id": 1,
    "candidate_block_size": 4,
    "candidate_topk_blocks": 3,
    "engram_layer_ids": [1],
    "engram_vocab_size": 50,
    "engram_num_embeddings": [408],
    "engram_head_dim": 32,
    "num_nextn_predict_layers": 1,
    "dspark_target_layer_ids": [1, 2],
    "dspark_n_routed_experts": 3,
    "dspark_num_experts_per_tok": 2,
}
_V4 = _SMALL | {
    "head_dim": 96,
    "qk_rope_head_dim": 32,
    "num_hidden_layers": 2,
    "num_hash_layers": 1,
    "compress_ratios": [4, 128, 0],
    "dspark_target_layer_ids": [0, 1],
    "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]},
}


def v41(**changes):
    config = json.loads((DATA / "v41-tiny.json").read_text())
    text = config["text_config"] = config["text_config"] | _V41 | changes
    text["num_hidden_layers"] = len(text["compress_ratios"]) - text["num_nextn_predict_layers"]
    return config


def v4(**changes):
    return json.loads((DATA / "v4-tiny" / "config.json").read_text()) | _V4 | changes


def schedule(ratios, sources, indexers, stages=1, **changes):
    return v41(
        compress_ratios=[*ratios, *[0] * stages],
        kv_source_layer_ids=sources,
        index_source_layer_ids=indexers,
        num_nextn_predict_layers=stages,
        **changes,
    )


VARIANTS = {
    "no Engram, drafter or candidates": schedule(
        [0, 2, 2, 1], [1, 3], [1, 3], stages=0, engram_layer_ids=[], candidate_source_layer_id=-1
    ),
    "windows only": schedule([0, 0, 0], [], [], sliding_window=3, engram_layer_ids=[0, 2], hc_mult=1),
    "ratios 3 and 4": schedule(
        [3, 0, 3, 4, 4, 0], [0, 3], [0, 2, 3, 4], candidate_source_layer_id=3, candidate_block_size=3, hc_mult=3
    ),
    "Engram and taps in the decoder": schedule(
        [1, 1, 1, 1, 1],
        [0],
        [0, 3],
        stages=2,
        sliding_window=5,
        candidate_source_layer_id=0,
        engram_layer_ids=[4, 2],
        engram_max_ngram_size=2,
        engram_n_heads=3,
        dspark_target_layer_ids=[0, 3],
        dspark_block_size=9,
        dspark_n_routed_experts=0,
        dspark_num_experts_per_tok=0,
    ),
    "a source above the candidates'": schedule(
        [2, 2, 2, 2], [0, 2], [0, 2, 3], candidate_source_layer_id=0, candidate_block_size=2, hc_mult=2
    ),
    "odd sizes": v41(
        vocab_size=333,
        hidden_size=96,
        moe_intermediate_size=96,
        num_attention_heads=3,
        o_groups=1,
        head_dim=96,
        qk_rope_head_dim=24,
        index_n_heads=3,
        index_head_dim=96,
        index_topk=7,
        sliding_window=37,
        n_routed_experts=5,
        num_experts_per_tok=1,
        swiglu_limit=0,
        rope_scaling=None,
        dspark_block_size=2,
        dspark_markov_rank=10,
    ),
    "V4, other ratios": v4(
        num_hidden_layers=5,
        compress_ratios=[16, 4, 0, 6, 0, 0, 0],
        num_hash_layers=0,
        sliding_window=5,
        hc_mult=2,
        dspark_target_layer_ids=[2, 4],
        dspark_block_size=3,
    ),
    "V4, odd sizes": v4(
        hidden_size=96,
        num_attention_heads=3,
        o_groups=3,
        head_dim=160,
        index_head_dim=64,
        index_n_heads=5,
        compress_ratios=[8, 4, 0],
        num_hash_layers=2,
        dspark_target_layer_ids=[0],
    ),
}


def build(config, folder):
    if config["model_type"] == "deepseek_v41":
        make_checkpoint(config, folder)
        return folder
    tensors = list(_v4_tensors(config))
    data = b"".join(chunk.tobytes() for tensor in tensors for chunk in tensor.chunks())
    (folder / "model-1.safetensors").write_bytes(safetensors_header(tensors) + data)
    shards = dict.fromkeys((tensor.name for tensor in tensors), "model-1.safetensors")
    random, resolved = np.random.default_rng(0), Config.from_dict(config)
    for layer in (layer for layer in resolved.layers if layer.hashed):
        name, order = f"{layer.name}.ffn.gate.tid2eid", random.random((resolved.vocab_size, layer.experts)).argsort()
        shards[name] = f"{layer.name}.safetensors"
        mx.save_safetensors(str(folder / shards[name]), {name: mx.array(order[:, : layer.experts_per_token])})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(config))
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).write_bytes((DATA / "v4-tiny" / name).read_bytes())
    return folder


def _v4_tensors(config):
    draw = Weights({"text_config": config}, seed=0)
    for entry in schema(Config.from_dict(config)).values():
        name, kind, shape, released = entry
        if kind == "experts":
            for expert in range(shape[0]):
                for projection, size in zip(PROJECTIONS, projection_shapes(entry), strict=True):
                    yield from draw.fp4(f"{name}.{expert}.{projection}", *size, 0.7)
        elif kind == "matrix":
            yield from draw.fp8(name, *shape) if released == "FP8" else [draw.bf16(name, *shape)]
        elif released != "I64":
            mean = float(name.endswith(("weight", "_scale")))
            yield draw.dense(name, shape, shape[-1] ** -0.5 if name.endswith("_fn") else 0.3, mean, released)
