from io import BytesIO

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.PngImagePlugin
import pytest

from ds4mlx.images.decoding import MAX_BYTES, UnusableImage, open_image, to_rgb
from tests.images.pictures import HEIC, A, B, claiming, noise, saved

pytestmark = pytest.mark.filterwarnings("error")


def pixels(data):
    return np.asarray(to_rgb(open_image(data)))


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return exif.tobytes()


def test_every_colour_and_alpha_is_blended_onto_near_white():
    value, alpha = np.indices((256, 256))
    data = saved(PIL.Image.fromarray(np.stack([value, value, value, alpha], -1).astype(np.uint8)))
    assert np.array_equal(pixels(data)[..., 1], (value * alpha + 253 * (255 - alpha) + 127) // 255)


def test_16_bit_grey_is_divided_and_not_clipped():
    picture = PIL.Image.fromarray(np.array([[0, 257, 128 * 257, 65535]], np.uint16))
    assert pixels(saved(picture))[0, :, 0].tolist() == [0, 1, 128, 255]
    assert pixels(saved(picture, transparency=257))[0, :, 0].tolist() == [0, 253, 128, 255]


@pytest.mark.parametrize(
    ("mode", "format"), [("L", "PNG"), ("1", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("LA", "PNG")]
)
def test_other_modes_become_rgb(mode, format):
    data = saved(noise(9, 7).convert(mode), format)
    assert np.array_equal(pixels(data), PIL.Image.open(BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_exif_orientation_is_applied(format):
    upright = np.rot90(pixels(saved(noise(9, 7), format)), -1)
    assert np.array_equal(pixels(saved(noise(9, 7), format, exif=turned())), upright)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0garbled, not TIFF", turned()[:9], turned()[:19]], ids=["garbled", "cut", "cut later"]
)
def test_broken_exif_leaves_the_image_as_it_is(format, exif):
    assert np.array_equal(pixels(saved(noise(9, 7), format, exif=exif)), pixels(saved(noise(9, 7), format)))


@pytest.mark.parametrize(("format", "single"), [("MPO", "JPEG"), ("GIF", "GIF")])
def test_a_file_of_two_pictures_gives_its_first(format, single):
    data = saved(noise(16, 16), format, save_all=True, append_images=[noise(16, 16, seed=1)])
    assert PIL.Image.open(BytesIO(data)).n_frames == 2
    assert np.array_equal(pixels(data), pixels(saved(noise(16, 16), single)))


@pytest.mark.parametrize("size", [(60_000, 60_000), (10_000, 10_000), (8193, 1)])
def test_a_huge_image_is_refused_from_its_header(size, monkeypatch):
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(UnusableImage, match=r"8,192 (pixels )?a side\. Scale it down"):
        pixels(claiming(*size))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (lambda: b"", "not a PNG, JPEG, WebP or GIF"),
        (lambda: saved(noise(4, 4), "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (lambda: HEIC, "HEIC.*sips -s format jpeg"),
        (lambda: B[:2000], "cut short"),
        (lambda: A + bytes(MAX_BYTES), "64 MiB"),
    ],
)
def test_what_cannot_be_used_names_its_cause(data, words):
    with pytest.raises(UnusableImage, match=words):
        pixels(data())


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_any_damage_gives_pixels_or_our_error(format):
    random = np.random.default_rng(0)
    whole = saved(noise(12, 12), format, exif=turned())
    outcomes = set()
    for _ in range(100):
        data = bytearray(whole[: random.integers(len(whole) // 2, 4 * len(whole))])
        data[random.integers(len(data))] ^= 1 << random.integers(8)
        try:
            outcomes.add(pixels(bytes(data)).shape[2])
        except UnusableImage:
            outcomes.add("refused")
    assert outcomes == {3, "refused"}


@pytest.mark.parametrize("kind", ["iCCP", "zTXt", "iTXt"])
def test_a_png_with_megabytes_of_compressed_metadata_is_not_called_damaged(kind):
    history = "<rdf:li>xmp.did:0</rdf:li>" * 100_000
    info = PIL.PngImagePlugin.PngInfo()
    if kind != "iCCP":
        (info.add_text if kind == "zTXt" else info.add_itxt)("XML:com.adobe.xmp", history, zip=True)
    data = saved(noise(6, 4), pnginfo=info, icc_profile=history.encode() if kind == "iCCP" else None)
    assert kind.encode() in data and np.array_equal(pixels(data), noise(6, 4))


def test_a_pngs_orientation_may_be_in_its_xmp():
    info = PIL.PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", '<rdf:Description tiff:Orientation="6"/>')
    assert pixels(saved(noise(6, 4), pnginfo=info)).shape == (6, 4, 3)
