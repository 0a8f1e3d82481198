import json
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

from ds4mlx.checkpoint.releases import V41_FLASH
from ds4mlx.images.canvas import canvas_size, count_positions, draw_canvas
from ds4mlx.images.processor import ImageProcessor
from tests.images.pictures import GOLDEN, SPEC, STAGES, A, B, C

SPECS = {"release": V41_FLASH.vision, "checkpoint": SPEC}


@pytest.mark.parametrize("name", SPECS)
def test_sizes_match_the_goldens(name):
    for width, height, *expected in json.loads((GOLDEN / "sizes.json").read_text())[name]:
        canvas = canvas_size(SPECS[name], (width, height))
        assert [*canvas, count_positions(SPECS[name], canvas)] == expected


@pytest.mark.parametrize(("name", "data"), [("a", A), ("b", B), ("c", C)], ids="abc")
def test_canvases_match_the_goldens(name, data):
    assert np.array_equal(ImageProcessor(SPEC)(data).canvas(SPEC), STAGES[f"{name}.pixels"])


@pytest.mark.parametrize("name", SPECS)
def test_every_size_has_a_canvas_of_whole_patches_within_the_limit(name):
    spec = SPECS[name]
    for size in (2 ** np.random.default_rng(0).uniform(0, 13, (3000, 2))).astype(int).tolist():
        canvas = canvas_size(spec, size)
        assert min(canvas) > 0 and not any(side % spec.patch_size for side in canvas)
        assert count_positions(spec, canvas) <= spec.max_image_tokens


@pytest.mark.parametrize("size", [(8192, 1), (1, 8192)])
def test_the_thinnest_image_is_still_drawn(size):
    assert draw_canvas(SPEC, PIL.Image.new("RGB", size, "white")).max() == 255


def test_an_image_past_the_configs_ratio_is_stretched():
    pixels = draw_canvas(replace(SPEC, max_wh_ratio=2), PIL.Image.new("RGB", (700, 70), "white"))
    assert pixels.shape == (70, 140, 3) and pixels.min() == 255
