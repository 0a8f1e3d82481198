"""The cache's row codecs, against the reference's results and against their definitions in NumPy."""

import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.quant.rows import pack, q4e, q4p, q8, unpack
from tests.goldens import golden

V4_ROW = q8(512, block=64, tail=64)
FORMATS = {"Q8": q8(96), "Q4p": q4p(96), "Q4e": q4e(96), "V4": q8(160, block=64, tail=32)}

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)])


def rounded(x, format):
    return unpack(pack(mx.array(x), format), format)


def nearest(x, grid):
    """Ties go to the even code."""
    distance = np.abs(np.abs(x)[..., None] - grid)
    nearest = distance == distance.min(axis=-1, keepdims=True)
    return np.sign(x) * grid[(nearest * (2 - np.arange(len(grid)) % 2)).argmax(axis=-1)]


def defined(x, format):
    grid = E4M3 if format.bits == 8 else E2M1
    blocks = x[:, : format.coded].reshape(len(x), -1, format.block)
    least = np.maximum(np.abs(blocks).max(axis=-1, keepdims=True), np.float32(format.floor)) / grid[-1]
    scale = 2 ** np.ceil(np.log2(least)) if format.scale == "e8m0" else nearest(least, E4M3)
    coded = (scale * nearest((blocks / scale).clip(-grid[-1], grid[-1]), grid)).reshape(len(x), -1)
    return np.hstack([coded, mx.array(x[:, format.coded :]).astype(mx.bfloat16).astype(mx.float32)])


def rows(format, seed):
    """Of every size from far below the floors up, half of them so coarse that ties and scale edges are common."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((120, format.width))
    x[::2] = np.round(x[::2] * 8) / 8
    x[0] = 0
    return (x * 2.0 ** random.integers(-30, 9, (len(x), 1))).astype(np.float32)


@pytest.mark.parametrize(("name", "format"), [("fp8", q8), ("fp4_pow2", q4p), ("fp4_e4m3", q4e)])
def test_rounding_golden(name, format):
    expected = golden("v41-tiny-golden/rounding")
    assert mx.array_equal(rounded(expected["input"], format(expected["input"].shape[-1])), expected[name])


def test_v4_rounding_golden():
    expected = golden("v4-tiny-golden/layers_f32")
    assert mx.array_equal(rounded(expected["row_codec.input"], V4_ROW), expected["row_codec.output"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_rounding_is_as_defined(format, seed):
    x = rows(format, seed)
    assert np.array_equal(rounded(x, format), defined(x, format))


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_rows_bytes_depend_on_that_row_alone(format):
    x = mx.array(rows(format, 3))
    packed = pack(x.reshape(4, -1, format.width), format).reshape(len(x), format.nbytes)
    assert all(mx.array_equal(pack(x[i], format), packed[i]) for i in range(0, len(x), 17))


def test_sizes_at_the_released_widths():
    assert [format.nbytes for format in (q8(512), q4e(512), q4p(128), V4_ROW)] == [528, 288, 68, 584]


def test_the_584_bytes_of_a_v4_row():
    """448 E4M3 codes, 64 little-endian BF16 values, an E8M0 scale for each run of 64, and one byte of padding."""
    x = np.zeros(512, np.float32)
    runs = x[:448].reshape(7, 64)
    scales = 2.0 ** np.arange(-3, 3)[:, None]
    runs[:6, :4] = scales * [1, -1.75, 17, 2**-9]  # 17 lies between 16 and 18
    runs[:6, 63:] = scales * 448  # in its other half, so that runs of 32 would give the first half another scale
    x[448:] = [1.0, -2.0, 1 + 2**-7, 1 + 2**-8] * 16  # the last is a tie too

    codes = (bytes([0x38, 0xBE, 0x58, 0x01]) + bytes(59) + b"\x7e") * 6 + bytes(64)
    tail = bytes.fromhex("803f 00c0 813f 803f") * 16
    exponents = bytes([124, 125, 126, 127, 128, 129, 105])  # a run of zeros has the floor's: 2^-22 >= 1e-4 / 448
    assert bytes(pack(mx.array(x), V4_ROW).tolist()) == codes + tail + exponents + b"\0"


def test_the_even_channel_is_the_low_nibble():
    x = mx.array([[0.5, -6.0, -1.5, 4.0] * 8]) * 4
    assert pack(x, q4p(32)).tolist() == [[0xF1, 0x6B] * 8 + [129, 0, 0, 0]]
    assert pack(x, q4e(32)).tolist() == [[0xF1, 0x6B] * 8 + [0x48, 0x48, 0, 0]]
