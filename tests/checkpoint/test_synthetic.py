import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.checkpoint.schema import schema
from ds4mlx.checkpoint.synthetic import PlaceholderWeights, RandomWeights
from ds4mlx.checkpoint.weights import Weights


def outline(weights, entry):
    found = getattr(weights, entry.kind)(entry.name)
    if entry.kind == "rows":
        return found.read(np.array([[0, entry.shape[0] - 1]])).result().shape
    if entry.kind == "array":
        return found.shape, found.dtype
    return [(m.format, [(a.shape, a.dtype) for a in m.arrays]) for m in (found if entry.kind == "experts" else [found])]


@pytest.mark.parametrize("kind", [PlaceholderWeights, RandomWeights])
@pytest.mark.parametrize("model", ["small", "v4_tiny"])
def test_they_have_the_shapes_and_dtypes_of_real_weights(kind, model, request):
    checkpoint = Checkpoint(request.getfixturevalue(model))
    real, made = Weights(checkpoint), kind(checkpoint.config)
    for entry in checkpoint.schema.values():
        assert outline(made, entry) == outline(real, entry), entry.name


def test_random_matrices_keep_a_signal_near_its_size(small):
    ffn = RandomWeights(Checkpoint(small).config).under("layers.0.ffn")
    for matrix in ffn.matrix("gate"), ffn.matrix("shared_experts.w2"), ffn.experts("experts").w1:
        assert 0.6 < matrix.dequantize().std().item() * matrix.shape[-1] ** 0.5 < 1.6


@pytest.mark.parametrize(("config", "expert_bytes"), [(V41_FLASH, 288_777_830_400), (V4_FLASH, 147_169_738_752)])
def test_placeholders_of_a_release_take_no_memory(config, expert_bytes):
    weights, before = PlaceholderWeights(config), mx.get_active_memory()
    held = {name: getattr(weights, entry.kind)(name) for name, entry in schema(config).items()}
    assert mx.get_active_memory() - before < 1e6
    assert sum(m.nbytes for layer in config.layers for m in held[f"{layer.name}.ffn.experts"]) == expert_bytes
