"""What any release converted still opens."""

import mlx.core as mx
import pytest

import ds4mlx
from tests.goldens import DATA, worst


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_conversion_gives_its_logits(version):
    saved = mx.load(str(DATA / "formats" / f"converted-{version}-logits.safetensors"))
    with ds4mlx.load(DATA / "formats" / f"converted-{version}", dtype="float32", kernels="ops") as engine:
        assert worst(engine.session().logits(saved["ids"].tolist()), saved["logits"]) <= 1e-3


def test_a_lossy_model_is_not_converted_again(tmp_path):
    with pytest.raises(ds4mlx.InputError, match="3-bit experts already"):
        ds4mlx.convert(DATA / "formats" / "converted-1", tmp_path, "q2")
