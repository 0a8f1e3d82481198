"""A prompt has the same bits whatever its cuts, the chunk size, the tuning and the size of the expert cache."""

import random
from itertools import pairwise

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.engine.forward import Forward
from ds4mlx.metal.launch import LaunchOptions
from tests.models.test_vision_goldens import PROMPT, finished, golden_sequence
from tests.variants import build, v4, v41

LENGTH = 40  # past the window, the top-k and the candidates of these models
CONFIGS = {"v41": v41(), "v4": v4(num_hidden_layers=3, compress_ratios=[0, 4, 16, 0])}

slow = pytest.mark.slow
m5 = pytest.mark.mac(m5=True)


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, tmp_path_factory):
    return build(CONFIGS[request.param], tmp_path_factory.mktemp(request.param))


def random_pieces(draw, length):
    """Slices that cover a prompt. One has a single token."""
    single = draw.randrange(1, length - 1)
    cuts = {0, single, single + 1, length, *draw.sample(range(1, length), 2)}
    return [slice(start, end) for start, end in pairwise(sorted(cuts))]


def results(engine, ids, pieces):
    """The last token's logits, which skip the work that they do not need, and every token's hidden state."""
    lazy, thorough = engine.session(shared=False), engine.session(shared=False)
    logits = [lazy.prefill(ids[piece]) for piece in pieces][-1]
    hidden_states = mx.concatenate([thorough.hidden_states(ids[piece]) for piece in pieces])
    assert not engine._executor.runner.model.ops.dropped
    return logits.tolist(), hidden_states.tolist()


def check_cuts(model, kernels, seed, monkeypatch):
    def random_layout(options):
        return random.Random(f"{seed} {options.job}").choice(list(options.launches))

    draw = random.Random(seed)
    ids = [draw.randrange(3, 290) for _ in range(LENGTH)]
    with ds4mlx.load(model, dtype="bfloat16", kernels=kernels) as engine:
        expected = results(engine, ids, [slice(LENGTH)])

    monkeypatch.setattr("ds4mlx.metal.ops.grouped.MAX_SHORT_TOKENS", 4)  # longer chunks get a tuned tile
    monkeypatch.setattr(LaunchOptions, "default", property(random_layout))
    for slots in None, draw.choice([6, 6, 7, 10]):
        chunk = draw.randrange(3, LENGTH)
        with ds4mlx.load(model, dtype="bfloat16", kernels=kernels, prefill_chunk=chunk, expert_slots=slots) as engine:
            assert results(engine, ids, random_pieces(draw, LENGTH)) == expected


def check_images(folder, kernels):
    """The goldens' prompt has images at positions 6 to 13 and from 21, so that cuts fall inside them."""

    def hidden_states(engine, pieces):
        sequence = golden_sequence(engine)
        tokens = sequence.tokens[:PROMPT]
        sequence.tokens.clear()
        rows = []
        for piece in pieces:
            sequence.tokens.extend(tokens[piece])
            rows += finished(engine._executor.forward(sequence, Forward(piece.start, "hidden_states"))).tolist()
        return rows

    with ds4mlx.load(folder, dtype="bfloat16", kernels=kernels) as engine:
        expected = engine._thread.call(hidden_states, engine, [slice(0, PROMPT)])
    pieces = [slice(*ends) for ends in pairwise([0, 8, 9, 30, PROMPT])]
    with ds4mlx.load(folder, dtype="bfloat16", kernels=kernels, prefill_chunk=13, expert_slots=6) as engine:
        assert engine._thread.call(hidden_states, engine, pieces) == expected


@slow
@pytest.mark.parametrize(
    ("kernels", "seed"),
    [("metal", 0), ("ops", 1), pytest.param("auto", 2, marks=m5)],
    ids=["kernels", "plain ops", "an M5 with self-checks"],
)
def test_random_cuts_on_a_mac(mac, monkeypatch, model, kernels, seed):
    check_cuts(model, kernels, seed, monkeypatch)
    on_tensor_units = {name.rpartition("_")[0] for name in mac.built if name.startswith("tensor_")}
    assert len(on_tensor_units) == (3 if kernels == "auto" else 0)


@slow
@pytest.mark.parametrize("seed", [0, 1])
def test_random_cuts_with_plain_ops_on_this_machine(monkeypatch, model, seed):
    check_cuts(model, "ops", seed, monkeypatch)


@slow
def test_cuts_inside_images_on_a_mac(mac, v41_vision):
    check_images(v41_vision, "metal")


@slow
def test_cuts_inside_images_with_plain_ops_on_this_machine(v41_vision):
    check_images(v41_vision, "ops")
