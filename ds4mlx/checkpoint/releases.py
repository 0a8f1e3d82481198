"""The sizes of the released models, for checking kernels, timing and tracing where their files are not at hand."""

from ds4mlx.config import Config

_SHARED: dict[str, object] = {
    "vocab_size": 129280,
    "max_position_embeddings": 1 << 20,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"factor": 16, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 65536},
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_markov_rank": 256,
}

V41_FIELDS = _SHARED | {
    "model_type": "deepseek_v41",
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "q_lora_rank": 1280,
    "rms_norm_eps": 1e-20,
    "n_routed_experts": 384,
    "moe_intermediate_size": 2304,
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "index_n_heads": 32,
    "candidate_source_layer_id": 20,
    "candidate_block_size": 8,
    "candidate_topk_blocks": 2048,
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384006168, 384016682],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 16_000_000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 99092,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}
V41_FLASH = Config.from_dict(V41_FIELDS)

V4_FLASH = Config.from_dict(
    _SHARED
    | {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 43,
        "hidden_size": 4096,
        "q_lora_rank": 1024,
        "rms_norm_eps": 1e-6,
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "num_hash_layers": 3,
        "compress_ratios": [0] * 2 + [4, 128] * 20 + [4] + [0] * 3,
        "index_n_heads": 64,
        "dspark_target_layer_ids": [40, 41, 42],
    }
)
"""The 0731 release. The original has the same backbone and no drafter."""
