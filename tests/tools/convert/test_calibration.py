import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.tools.convert import calibration as calibrate
from ds4mlx.tools.convert.calibration import importance

TEXT = "Rivers run down to the sea, and the sea is never full."


def test_the_sums_are_those_of_each_experts_own_inputs(small, monkeypatch):
    monkeypatch.setattr(calibrate, "_GROUP", 3)
    measured, calls = importance(small, TEXT, dtype="float32"), []
    with ds4mlx.load(small, dtype="float32", kernels="ops") as engine:
        ffn, ids = engine._executor.runner.model.layers[-1].ffn, engine.tokenizer.encode(TEXT)
        ffn.routing_hooks.append(lambda *call: calls.append(call))
        engine.session().logits([engine.tokenizer.bos_id, *ids[:-1]])
        w1, _, w3 = (np.array(m.dequantize()) for m in Weights(engine.checkpoint).experts("layers.2.ffn.experts"))
    ((x, chosen, weights),) = calls
    expected = np.zeros((2, 4, 64))
    for row, choices, shares in zip(np.array(x), chosen.tolist(), weights.tolist(), strict=True):
        for expert, share in zip(choices, shares, strict=True):
            gate, up = np.minimum(w1[expert] @ row, 10), np.clip(w3[expert] @ row, -10, 10)
            expected[:, expert] += np.square(share * np.stack([row, gate / (1 + np.exp(-gate)) * up]))
    assert len(x) == len(ids) and len(measured) == 2 * 3
    np.testing.assert_allclose([measured[f"layers.2.ffn.experts.w{p}"] for p in (1, 2)], expected, rtol=1e-3)


@pytest.mark.parametrize("model", ["small", "v4_tiny"])
def test_streamed_experts_give_the_same_sums(model, request):
    folder = request.getfixturevalue(model)
    resident, streamed = (importance(folder, TEXT[:20], expert_slots=slots) for slots in (None, 8))
    assert all(sums.any() and np.array_equal(sums, streamed[key]) for key, sums in resident.items())


def test_a_long_text_is_sampled_from_end_to_end(small, monkeypatch):
    monkeypatch.setattr(calibrate, "PASSAGE_TOKENS", 10)
    monkeypatch.setattr(calibrate, "MOST_PASSAGES", 2)
    long, sample = (importance(small, "".join(10 * digit for digit in digits)) for digits in ("123456", "14"))
    assert all(np.array_equal(sums, sample[key]) for key, sums in long.items())


def test_the_model_is_freed_before_the_conversion_begins(small):
    before = mx.get_active_memory()
    importance(small, TEXT)
    assert mx.get_active_memory() - before < 100_000
