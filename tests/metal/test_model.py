"""The whole model on the kernels: the goldens, and the equalities that drafting rests on."""

import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.metal import launch
from tests.goldens import V4_IDS, V41, V41_IDS, feed, worst
from tests.models import test_v4_goldens as v4
from tests.models import test_v41_goldens as v41
from tests.support.mslsim.runtime import Order
from tests.variants import VARIANTS, build

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_order(gpu, monkeypatch):
    """test_kernels.py tries all three."""
    if gpu:
        monkeypatch.setattr(gpu, "orders", [Order.SHUFFLED])


@pytest.mark.parametrize(
    "sizes",
    [[6], pytest.param([200], marks=slow), pytest.param([1, 6, 30, 1, 7, 2, 110, 8, *[1] * 35], marks=slow)],
    ids=["a block", "one shot", "chunks and steps"],
)
def test_v41_logits(v41_tiny, sizes):
    with ds4mlx.load(v41_tiny, dtype="float32", kernels="metal") as engine:
        assert worst(feed(engine.session(), V41_IDS, sizes), V41["logits"][: sum(sizes)]) <= 1e-4


@slow
def test_v41_drafts(v41_tiny):
    with ds4mlx.load(v41_tiny, dtype="float32", kernels="metal") as engine:
        v41.check_drafts(engine, 3)


@slow
def test_v41_bfloat16(v41_tiny):
    with ds4mlx.load(v41_tiny, kernels="metal") as engine:
        v41.check_bfloat16(feed(engine.session(), V41_IDS, [187, 1, 6, 6]))


@slow
def test_v4_logits_and_drafts(v4_tiny):
    with ds4mlx.load(v4_tiny, dtype="float32", kernels="metal") as engine:
        v4.check_logits(feed(engine.session(), V4_IDS, [124, 6, 1, 121, 1, 6, 1, 40]))
        v4.check_drafts(engine, 4)


@slow
@pytest.mark.parametrize("model", ["v41_tiny", "v4_tiny"])
def test_a_row_has_the_same_bits_alone(request, model):
    with ds4mlx.load(request.getfixturevalue(model), kernels="metal") as engine:
        alone, together = (feed(engine.session(), V4_IDS, [26, *sizes]) for sizes in ([1] * 7, [6, 1]))
        assert mx.array_equal(alone, together)


@slow
@pytest.mark.parametrize("variant", list(VARIANTS)[1::3])
def test_every_kernel_passes_its_self_check_at_other_sizes(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "available", lambda: True)
    with ds4mlx.load(build(VARIANTS[variant], tmp_path)) as engine:
        assert ds4mlx.generate(engine, range(20, 60), max_tokens=2, seed=0, draft=False).token_ids
        assert engine._executor.runner.model.ops.kernels == "auto" and not engine._executor.runner.model.ops.dropped


@slow
def test_a_kernel_that_is_wrong_is_dropped_and_the_logits_are_right(v41_tiny, monkeypatch, caplog):
    read = launch._read
    monkeypatch.setattr(launch, "available", lambda: True)
    monkeypatch.setattr(launch, "_read", lambda name: read(name) + "syntax error" * (name == "route.metal"))
    with ds4mlx.load(v41_tiny, dtype="float32") as engine:
        assert worst(feed(engine.session(), V41_IDS, [1, 6]), V41["logits"][:7]) <= 1e-4
        assert list(engine._executor.runner.model.ops.dropped) == ["route"] and len(caplog.records) == 1


@slow
def test_a_chat_on_the_simulator(v41_tiny, simulator):
    script = Path(__file__).parents[2] / "scripts" / "simulate.py"
    command = [sys.executable, script, "chat", v41_tiny, "--kernels", "metal", "--max-tokens", "2", "--no-draft"]
    chat = subprocess.run([*command, "--no-save"], input="Hi\nMore\n", text=True, capture_output=True, check=True)
    assert (chat.stdout + chat.stderr).count("tok/s") == 2
