import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.checkpoint.stored import bytes_of
from ds4mlx.quant.host import dequantize
from ds4mlx.quant.matrix import DENSE, FP4, FP8, Format, Matrix

DTYPES = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", [DENSE, FP8, FP4, *(Format("affine", bits, 64) for bits in (2, 3, 4, 5, 6, 8))])
def test_numpy_agrees_with_mlx(format, dtype):
    weights = mx.random.normal((9, 256), key=mx.random.key(0)).astype(DTYPES[dtype]) * 2 ** mx.arange(-8, 1.0)[:, None]
    weights = weights.astype(DTYPES[dtype])
    arrays = [weights] if format == DENSE else mx.quantize(weights, format.group, format.bits, format.mode)
    expected = np.array(Matrix(format, *arrays).dequantize())
    np.testing.assert_allclose(dequantize(format, dtype, *bytes_of(arrays)), expected, rtol=1e-6, atol=1e-6)


def test_every_finite_fp8_code_is_exact():
    codes = np.arange(256, dtype=np.uint8)
    codes[codes & 127 == 127] = 0
    values = dequantize(FP8, "F8_E8M0", codes[None], np.full((1, 8), 127, np.uint8))
    assert np.array_equal(values[0], mx.from_fp8(mx.array(codes), mx.float32))
