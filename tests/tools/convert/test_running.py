"""Converted models in the engine."""

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx import convert
from tests.variants import build, v4

IDS = [0, *range(40, 51)]
RECIPES = {"q8": {}, "q3": {"engram_bits": 6}, "q2": {"engram_bits": 4}}


@pytest.fixture(scope="module")
def small_v4(tmp_path_factory):
    build(v4(), folder := tmp_path_factory.mktemp("v4"))
    return folder


def run(folder, **options):
    """The logits of a chunk and a step, and a reply, which is the same with drafts."""
    with ds4mlx.load(folder, **options) as engine:
        session = engine.session()
        logits = mx.concatenate([session.logits(IDS[:-2]), session.logits(IDS[-2:])])
        plain, drafted = (ds4mlx.generate(engine, IDS[:2], max_tokens=3, seed=1, draft=d) for d in (False, True))
        assert (
            plain.token_ids == drafted.token_ids
            and drafted.stats.drafted
            and not engine._executor.runner.model.ops.dropped
        )
    return logits, plain.token_ids


def same(a, b):
    return mx.array_equal(a[0], b[0]) and a[1] == b[1]


@pytest.mark.parametrize("model", ["small", pytest.param("v4_tiny", marks=pytest.mark.slow)])
def test_native_gives_the_same_bits(model, request, tmp_path):
    source = request.getfixturevalue(model)
    assert same(run(convert(source, tmp_path).out, expert_slots=12), run(source))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "recipe"), [*(("small", recipe) for recipe in RECIPES), ("small_v4", "q3")])
def test_a_recipe_gives_the_same_bits_resident_and_streamed(model, recipe, request, tmp_path):
    convert(request.getfixturevalue(model), tmp_path, recipe, **RECIPES[recipe])
    assert same(run(tmp_path), run(tmp_path, expert_slots=8))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["native", *RECIPES])
def test_a_recipe_runs_on_the_kernels_resident_and_streamed(small, recipe, tmp_path, gpu):
    convert(small, tmp_path, recipe, **RECIPES.get(recipe, {}))
    resident = run(tmp_path, kernels="metal", dtype="float32")
    assert same(resident, run(tmp_path, kernels="metal", dtype="float32", expert_slots=8))
    # A cached value on the edge of two codes may round either way, so most logits are far closer than the worst.
    assert mx.abs(resident[0] - run(tmp_path, kernels="ops", dtype="float32")[0]).mean() < 0.02
