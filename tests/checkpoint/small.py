"""A V4.1 checkpoint with one of everything, for tests that copy or convert one many times."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.make_checkpoint import make_checkpoint


def small_config(**changes):
    config = json.loads((Path(__file__).parents[1] / "data" / "v41-tiny.json").read_text())
    config["text_config"] |= {
        "vocab_size": 320,
        "hidden_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "o_groups": 2,
        "o_lora_rank": 32,
        "q_lora_rank": 32,
        "index_n_heads": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "compress_ratios": [0, 2, 1, 0],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2],
        "candidate_source_layer_id": 2,
        "engram_layer_ids": [1],
        "engram_vocab_size": 50,
        "num_nextn_predict_layers": 1,
        "dspark_target_layer_ids": [2],
        "dspark_n_routed_experts": 2,
        "dspark_num_experts_per_tok": 2,
    } | changes
    return config


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    make_checkpoint(small_config(), folder)
    return folder


@pytest.fixture
def scratch_copy(small, tmp_path):
    return shutil.copytree(small, tmp_path / "model")
