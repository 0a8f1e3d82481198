"""What images cost at the released sizes, and that text pays none of it."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from ds4mlx import hub
from ds4mlx.checkpoint.releases import V41_FLASH
from ds4mlx.checkpoint.synthetic import PlaceholderWeights
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import make_plan
from ds4mlx.engine.memory.scratch import Compute, tower_bytes
from ds4mlx.layers.context import BuildContext
from ds4mlx.metal.dispatch import Ops
from ds4mlx.models.vision import VisionModel
from tests.engine.memory.test_scratch import peak_of
from tests.support.costs.graphs import graph

LARGEST = np.zeros((42, 42882, 3), np.uint8)  # 9,189 patches


def released_tower():
    config = replace(V41_FLASH, vision=replace(V41_FLASH.vision, num_hidden_layers=2))
    return VisionModel(BuildContext(config, PlaceholderWeights(config), Ops("ops"), mx.bfloat16), resident=False)


def test_the_largest_image_makes_no_large_temporary_and_yields_after_each_block(request):
    mx.disable_compile()  # the exporter cannot describe MLX's compiled activations
    request.addfinalizer(mx.enable_compile)
    yields = []
    traced = graph(lambda: yields.extend(released_tower()(LARGEST)))
    assert 100e6 < traced.largest <= 0.5e9 and len(yields) == 2
    assert len(traced.named("ScaledDotProductAttention", "Softmax")) == 2 * 18  # bands, even where it is not fused


@pytest.mark.slow
@pytest.mark.mac("64GB", dry=True)
def test_the_largest_image_stays_within_the_plan(mac):
    peak = peak_of(lambda: list(released_tower()(LARGEST)))
    assert 0.2e9 < peak <= tower_bytes(V41_FLASH, 1 << 20, Compute()) < 1.2e9


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 96, 128, 256, 512])
def test_the_tower_takes_nothing_from_text(release, size):
    blind = replace(release, config=replace(release.config, vision=None))
    plan, text = (make_plan(sizes, Budget.of_mac(f"{size}GB")) for sizes in (release, blind))
    assert plan.items | {"vision": 0} == text.items and plan.fits
    assert plan.items["vision"] == (970_536_960 if size == 512 else 0)


@pytest.fixture(scope="module")
def release(hollow):
    sizes = Footprint.of(hub.catalog(hub.ModelRef(hollow)))
    return replace(sizes, config=V41_FLASH)
