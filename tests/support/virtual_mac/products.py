"""MLX's matrix products as its Metal back end sums them: in an order that depends on the number of rows.

The choice of kernel follows MLX 0.32.2 (`quantized.cpp` and `matmul.cpp`). A kernel that splits its sums is imitated
by splitting them likewise. The others only get an order of their own, which is not the one that a GPU has.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from .device import Device

_VECTOR_LIMITS = {17: (33, 25, 13), 15: (13, 15, 13), "Ultra": (32, 18, 12)}  # up to 2,048, 4,096 and any size


class Products:
    """Stand-ins for MLX's products, which call the CPU's. All sum in float32, as a GPU does and the CPU does not."""

    NAMES = "quantized_matmul", "gather_qmm", "gather_mm", "matmul"

    def __init__(self, device: Device) -> None:
        generation, self._size = re.findall(r"g(\d+)(\w)$", device.architecture)[0]
        self.has_tensor_units = int(generation) >= 17
        self._limits = _VECTOR_LIMITS["Ultra" if self._size == "d" else 17 if self.has_tensor_units else 15]
        self._cpu = {name: getattr(mx, name) for name in self.NAMES}

    def quantized_matmul(self, x: mx.array, w: mx.array, scales: mx.array, biases: Any = None, **how: Any) -> mx.array:
        product = self._cpu["quantized_matmul"]
        like = product(x, w, scales, biases, **how)
        if x.ndim < 2 or not how.get("transpose", True):
            return product(x.astype(mx.float32), w, scales, biases, **how).astype(like.dtype)
        columns = x.shape[-1]
        outputs = like.shape[-1]
        rows = x.size // columns if w.ndim == 2 else x.shape[-2]
        blocks = min(scales.shape[-1], columns // 32)
        parts = 1
        partial_dtype = mx.float32
        if rows < self._vector_limit(columns, outputs):
            parts = math.gcd(blocks, 2)
        elif like.size == rows * outputs:  # no batch, so MLX splits the sums until it has some 512 threadgroups
            most = max(1, 512 // (math.ceil(rows / 32) * math.ceil(outputs / 32)))
            parts = max(count for count in range(1, most + 1) if blocks % count == 0)
            partial_dtype = like.dtype
        operands = (a if a is None else _split(a, parts) for a in (x.astype(mx.float32), w, scales, biases))
        return _joined(product(*operands, **how).astype(partial_dtype)).astype(like.dtype)

    def gather_qmm(self, x: mx.array, w: mx.array, *args: Any, **how: Any) -> mx.array:
        def product(x: mx.array) -> mx.array:
            return self._cpu["gather_qmm"](x, w, *args, **how)

        like = product(x)
        *_, rows, outputs = like.shape
        matrices = like.size // (rows * outputs)
        walks_the_stack = rows == 1 and how.get("sorted_indices") and matrices >= max(16, 4 * len(w))
        if walks_the_stack or rows >= self._vector_limit(x.shape[-1], outputs):
            return _by_alternate_columns(product, x.astype(mx.float32)).astype(like.dtype)
        return product(x.astype(mx.float32)).astype(like.dtype)

    def gather_mm(self, x: mx.array, *args: Any, **how: Any) -> mx.array:
        product = self._cpu["gather_mm"]
        return product(x.astype(mx.float32), *args, **how).astype(product(x, *args, **how).dtype)

    def matmul(self, a: mx.array, b: mx.array, **how: Any) -> mx.array:
        product = self._cpu["matmul"]
        like = product(a, b, **how)
        if min(a.ndim, b.ndim) < 2 or not like.size:
            return like
        columns, outputs = b.shape[-2:]
        rows = a.size // columns if b.size == columns * outputs else a.shape[-2]  # a batch with one b is joined
        if min(rows, outputs) == 1:
            parts = 64
        elif like.size == rows * outputs:
            parts = self._dense_splits(rows, outputs, columns, like.dtype)
        else:
            return like
        parts = math.gcd(parts, columns)
        left, right = (_split(side.astype(mx.float32), parts) for side in (a, b.swapaxes(-1, -2)))
        return _joined(product(left, right.swapaxes(-1, -2))).astype(like.dtype)

    def _vector_limit(self, columns: int, outputs: int) -> int:
        """The fewest rows that get a matrix kernel."""
        size = max(columns, outputs)
        return self._limits[(size > 2048) + (size > 4096)]

    def _dense_splits(self, rows: int, outputs: int, columns: int, dtype: mx.Dtype) -> int:
        longer = max(rows, outputs)
        if self.has_tensor_units and dtype != mx.float32:
            splits = columns >= 3 * longer or (longer <= 1024 and columns > 2 * longer)
            return max(2, math.ceil(columns / 4096)) if splits else 1
        tiles = math.ceil(rows / 16) * math.ceil(outputs / 16)
        if tiles > (2048 if self._size in "sd" else 1024) or columns < max(128, longer):
            return 1
        return min(max(2, 1 << (columns // 16 // tiles - 1).bit_length()), 32)


def _split(operand: mx.array, parts: int) -> mx.array:
    """[..., rows, columns] as [..., parts, rows, columns / parts]."""
    return mx.unflatten(operand, -1, (parts, -1)).swapaxes(-2, -3)


def _joined(partial_sums: mx.array) -> mx.array:
    """The float32 sum over the parts, one after another whatever the shape."""
    return mx.cumsum(partial_sums.astype(mx.float32), axis=-3)[..., -1, :, :]


def _by_alternate_columns(product: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
    even = mx.arange(x.shape[-1]) % 2 == 0
    return product(mx.where(even, x, 0)) + product(mx.where(even, 0, x))
