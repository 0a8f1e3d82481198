from io import BytesIO
from itertools import pairwise

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFile
import PIL.PngImagePlugin
import pillow_heif
import pytest

from ds4mlx.images.decoding import MAX_BYTES, MAX_PIECES, UnusableImage, open_image, split_image, to_rgb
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


@pytest.mark.parametrize(("ink", "backdrop"), [("white", 127), ("black", 253)])
def test_lines_on_a_transparent_background_stay_visible(ink, backdrop):
    picture = PIL.Image.new("RGBA", (40, 40))
    PIL.ImageDraw.Draw(picture).line([(0, 20), (39, 20)], ink)
    PIL.ImageDraw.Draw(picture).line([(0, 30), (39, 30)], "blue")
    assert pixels(saved(picture))[[0, 20], 5, 0].tolist() == [backdrop, 255 if ink == "white" else 0]


@pytest.mark.parametrize(
    ("values", "dtype"), [([0, 200], np.int32), ([0, 200 * 257], np.int32), ([0, 200 / 255], np.float32)]
)
def test_grey_in_32_bits_keeps_its_brightness(values, dtype):
    assert np.asarray(to_rgb(PIL.Image.fromarray(np.array([values], dtype))))[0, :, 0].tolist() == [0, 200]


@pytest.mark.parametrize("format", ["HEIF", "AVIF", "TIFF", "BMP"])
def test_a_macs_other_formats_are_read_upright(format):
    pillow_heif.register_heif_opener()
    picture = PIL.Image.new("RGB", (64, 32), (200, 30, 30))
    picture.paste((30, 30, 200), (32, 0, 64, 32))
    turns = format != "BMP"
    read = pixels(saved(picture, format, **({"exif": turned()} if turns else {}))).astype(int)
    assert np.abs(read - np.rot90(picture, -turns)).mean() < 4


def test_a_tall_screenshot_is_cut_into_slices_that_overlap_and_leave_nothing_out():
    rows = np.arange(9000)
    page = np.stack([rows // 256, rows % 256, rows * 0], -1).astype(np.uint8)[:, None].repeat(400, 1)
    slices = [pixels(piece)[:, 0].astype(int) for piece in split_image(saved(PIL.Image.fromarray(page)))]
    spans = [(256 * piece[0, 0] + piece[0, 1], 256 * piece[-1, 0] + piece[-1, 1]) for piece in slices]
    assert (len(spans), spans[0][0], spans[-1][1]) == (6, 0, 8999)
    assert all(end - start > 32 for (_, end), (start, _) in pairwise(spans))


@pytest.mark.parametrize("size", [(1290, 2796), (12_000, 100), (100, 3000)])
def test_a_phones_screen_a_panorama_and_a_small_strip_stay_whole(size):
    data = saved(PIL.Image.new("L", size))
    assert split_image(data) == [data]


def test_each_page_of_a_tiff_is_an_image():
    pages = [noise(8, 8, seed) for seed in range(MAX_PIECES + 1)]
    pieces = split_image(saved(pages[0], "TIFF", save_all=True, append_images=pages[1:3]))
    assert np.array_equal([pixels(piece) for piece in pieces], pages[:3])
    with pytest.raises(UnusableImage, match="more than 32 pages"):
        split_image(saved(pages[0], "TIFF", save_all=True, append_images=pages[1:]))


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


@pytest.mark.parametrize("size", [(60_000, 60_000), (10_001, 10_000), (65_536, 1)])
def test_a_huge_image_is_refused_from_its_header(size, monkeypatch):
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(UnusableImage, match=r"100 megapixels and 65,535 a side\. Scale it down"):
        pixels(claiming(*size))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (lambda: b"", "not a PNG, JPEG, HEIC"),
        (lambda: saved(noise(4, 4), "TGA"), "not a PNG, JPEG, HEIC"),
        (lambda: HEIC, "damaged"),
        (lambda: B[:2000], "cut short"),
        (lambda: A + bytes(MAX_BYTES), "64 MiB"),
    ],
)
def test_what_cannot_be_used_names_its_cause(data, words):
    with pytest.raises(UnusableImage, match=words):
        pixels(data())


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP"])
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
