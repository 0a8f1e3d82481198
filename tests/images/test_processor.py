from io import BytesIO

import PIL.Image

from ds4mlx.checkpoint.releases import V41_FLASH
from ds4mlx.images import processor
from ds4mlx.images.processor import ImageProcessor
from tests.images.pictures import SPEC, A, B, saved, upside_down


def test_two_pictures_of_one_size_differ_at_every_position():
    ours, theirs = (ImageProcessor(SPEC)(data).ids for data in (B, upside_down(B)))
    assert len(ours) == len(theirs) == 18
    assert all(-(2**31) <= a < 0 and a != b for a, b in zip(ours, theirs, strict=True))


def test_a_picture_is_the_same_in_any_file():
    webp = saved(PIL.Image.open(BytesIO(A)), "WEBP", lossless=True)
    assert ImageProcessor(SPEC)(webp).ids == ImageProcessor(SPEC)(A).ids


def test_a_file_is_decoded_once(monkeypatch):
    process = ImageProcessor(SPEC)
    first = process(A)
    monkeypatch.delattr(processor, "open_image")
    assert process(A) == first and first.data == A


def test_low_detail_shrinks_the_long_side_to_512():
    process = ImageProcessor(V41_FLASH.vision)
    data = saved(PIL.Image.new("RGB", (1280, 720)))
    low = process(data, low_detail=True)
    assert (process(data).positions, low.size) == (578, (1280, 720))
    assert low.ids == process(saved(PIL.Image.new("RGB", (512, 288)))).ids
