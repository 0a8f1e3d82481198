"""What earlier releases converted still opens."""

import mlx.core as mx

import ds4mlx
from tests.goldens import DATA, worst


def test_version_1():
    saved = mx.load(str(DATA / "formats" / "converted-1-logits.safetensors"))
    with ds4mlx.load(DATA / "formats" / "converted-1", dtype="float32", kernels="ops") as engine:
        assert worst(engine.session().logits(saved["ids"].tolist()), saved["logits"]) <= 1e-3
