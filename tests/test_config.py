import json
import math

import pytest

from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.config import Config
from ds4mlx.errors import CheckpointError
from ds4mlx.models.model import reach
from tests.variants import schedule, v4, v41


def layers_that(config, holds):
    return [index for index, layer in enumerate(config.layers) if holds(layer)]


def test_the_roles_of_v41s_layers():
    assert layers_that(V41_FLASH, lambda layer: layer.compresses) == [2, 8, 14, 20]
    assert layers_that(V41_FLASH, lambda layer: layer.candidates == "makes") == [20]
    assert layers_that(V41_FLASH, lambda layer: layer.candidates == "uses") == [24, 28, 32, 36]
    assert layers_that(V41_FLASH, lambda layer: not layer.rope.yarn) == [0, 1]
    assert V41_FLASH.draft.taps == (37, 38, 39)
    assert [reach(V41_FLASH)[layer] for layer in (19, 20, 38, 39)] == [math.inf, 2414, 128, 1]


def test_the_roles_of_v4s_layers():
    assert layers_that(V4_FLASH, lambda layer: layer.compresses) == list(range(2, 43))
    assert layers_that(V4_FLASH, lambda layer: layer.indexes) == list(range(2, 43, 2))
    assert layers_that(V4_FLASH, lambda layer: layer.hashed) == [0, 1, 2]
    assert (len(V4_FLASH.draft.stages), V4_FLASH.draft.taps) == (3, (41, 42, 43))


def test_candidates_bind_every_later_indexer_of_their_ratio():
    config = Config.from_dict(schedule([2, 2, 2, 1], [0, 2, 3], [0, 1, 2, 3], candidate_source_layer_id=1))
    assert [layer.candidates for layer in config.layers] == [None, "makes", "uses", None]


@pytest.mark.parametrize("off", [{"candidate_source_layer_id": -1}, {"candidate_topk_blocks": 0}])
def test_candidates_can_be_switched_off(off):
    assert Config.from_dict(v41(**off)).candidates is None


@pytest.mark.parametrize("document", [{"model_type": "llama"}, {}, [], None, "deepseek_v41"])
def test_another_model_is_refused(document):
    with pytest.raises(CheckpointError, match=r"a/config\.json describes a model of type .*mlx-lm"):
        Config.from_dict(document, "a/config.json")


@pytest.mark.parametrize(
    ("make", "key", "value"),
    [
        (v41, "hidden_size", None),
        (v41, "hidden_size", 100),
        (v41, "sliding_window", True),
        (v41, "rms_norm_eps", math.nan),
        (v41, "rope_theta", math.inf),
        (v41, "rope_scaling", "yarn"),
        (v41, "o_groups", 3),
        (v41, "scoring_func", "softmax"),
        (v41, "n_routed_experts", 1),
        (v41, "kv_source_layer_ids", [0, 7]),
        (v41, "kv_source_layer_ids", 1),
        (v41, "engram_layer_ids", [1, 1]),
        (v41, "engram_num_embeddings", []),
        (v41, "engram_vocab_size", 10**30),
        (v41, "engram_pad_token_id", 320),
        (v41, "dspark_noise_token_id", 320),
        (v41, "dspark_target_layer_ids", []),
        (v41, "dspark_target_layer_ids", [2, 2]),
        (v41, "dspark_n_routed_experts", 1),
        (v4, "compress_ratios", [4]),
        (v4, "head_dim", 128),
        (v4, "index_head_dim", 96),
        (v4, "num_hash_layers", "3"),
    ],
)
def test_an_unfit_value_is_named(make, key, value):
    with pytest.raises(CheckpointError, match=rf"config\.json is not usable: {key} .*Download it again"):
        Config.from_dict(make(**{key: value}))


@pytest.mark.parametrize(
    ("ratios", "sources", "indexers", "complaint"),
    [
        ([2, 2, 1], [0], [0], "layer 2 has no KV source"),
        ([2, 2, 2], [1], [1], "layer 0 has no KV source"),
        ([0, 2, 2], [0, 1], [0, 1], "layer 0 is a source"),
        ([2, 2, 2], [0], [1], "must also be an index source"),
    ],
)
def test_an_impossible_schedule_is_refused(ratios, sources, indexers, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        Config.from_dict(schedule(ratios, sources, indexers))


@pytest.mark.parametrize("make", [v41, v4])
def test_no_value_in_any_place_raises_anything_else(make):
    document, refused = json.loads(json.dumps(make())), 0
    text = document.get("text_config", document)
    for section in document, text, text["rope_scaling"], document["quantization_config"]:
        for key, sound in list(section.items()):
            for section[key] in None, -1, 0, 1.5, 10**400, "x", [], [-1], [[]], {"a": 1}:
                try:
                    Config.from_dict(document)
                except CheckpointError:
                    refused += 1
            section[key] = sound
    assert refused > 200
