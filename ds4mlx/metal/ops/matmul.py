"""Prefill's products with weights other than the routed experts: MLX's own, with bits that no row count changes.

On a GPU, MLX chooses a kernel by the number of rows: a matvec for a few, and for some hundreds a matmul that splits
its sums in a way that depends on their number. It splits no batch of matrices. So a quantized product is padded to
whole tiles, and passed as a batch of its two halves. Unquantized ones are small, and run in pieces of one size.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.metal.op import Arguments, close, same_bits
from ds4mlx.metal.ops.matvec import LINEAR, native_linear, working_dtype
from ds4mlx.metal.selfcheck import FAILURES, evenly_spaced, expected_result, reason
from ds4mlx.metal.tiles import ROW_TILE, TILE_BYTES, in_equal_pieces, in_pieces, whole_tiles
from ds4mlx.metal.tuning.trials import order_sensitive_inputs
from ds4mlx.quant.matrix import DENSE, Matrix

PIECE_ROWS = 256
"""A row's bits are by definition those that it has in a product of this many rows."""

_SMALL_MATRIX = 2048  # up to this many rows and columns, an M5 still takes its matvec for half a tile of x
_SLACK = 4  # MLX's matrix kernels round the weights to the activations' dtype


class PrefillMatmul:
    """`linear`, `linear_pair` and `swiglu` for prefill.

    With `on_check`, nothing about MLX is taken on trust. Each shape's first result is compared with its reference's;
    `on_check` is given the finding, and returns the one that stands. After a fault `decode_linear` takes over for good.
    And a number of rows is multiplied at once only if that is seen to give the bits of PIECE_ROWS rows.
    """

    def __init__(
        self,
        decode_linear: Callable[[mx.array, Matrix, mx.Dtype], mx.array],
        activate: Callable[[mx.array, mx.array, float], mx.array],
        on_check: Callable[[str | None, Arguments], str | None] | None,
    ) -> None:
        self._decode_linear = decode_linear
        self._activate = activate
        self._on_check = on_check
        self._failed = False
        self._checked: set[Hashable] = set()
        self._agreeing: dict[Hashable, bool] = {}  # by shape and row count

    def linear(self, x: mx.array, w: Matrix, dtype: mx.Dtype) -> mx.array:
        if not self._failed:
            result = self._product(x, w, dtype)
            shape = w.form, x.shape[1], x.dtype, dtype
            if self._on_check is None or shape in self._checked:
                return result
            if not self._on_check(_fault(result, x, w), (x, w, dtype)):
                self._checked.add(shape)
                return result
            self._failed = True
        return in_pieces(lambda piece: self._decode_linear(piece, w, dtype), MAX_DECODE_TOKENS, x)

    def linear_pair(self, x: mx.array, a: Matrix, b: Matrix, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
        return self.linear(x, a, dtype), self.linear(x, b, dtype)

    def swiglu(self, x: mx.array, w1: Matrix, w3: Matrix, limit: float) -> mx.array:
        return self._activate(*self.linear_pair(x, w1, w3, working_dtype(x, x.dtype)), limit).astype(x.dtype)

    def _product(self, x: mx.array, w: Matrix, dtype: mx.Dtype) -> mx.array:
        if w.format == DENSE:
            return dense_product(x, w, dtype)
        if mx.default_device() == mx.cpu:  # which takes one row at a time
            return native_linear(x, w, dtype)
        least = 2 * ROW_TILE if max(w.shape[-2:]) <= _SMALL_MATRIX else ROW_TILE
        rows = max(whole_tiles(len(x)), least)
        while self._on_check and not self._keeps_bits(rows, x, w, dtype):
            rows = min(rows + ROW_TILE, PIECE_ROWS)
        return in_equal_pieces(partial(_as_batch, w=w, dtype=dtype), rows, x)

    def _keeps_bits(self, rows: int, x: mx.array, w: Matrix, dtype: mx.Dtype) -> bool:
        """Whether `rows` rows at once get the bits of PIECE_ROWS. The powers of two on either side stand for them."""
        for count in {1 << (rows.bit_length() - 1), 1 << (rows - 1).bit_length()} - {PIECE_ROWS}:
            key = w.form, x.shape[1], x.dtype, dtype, count
            if key not in self._agreeing:
                self._agreeing[key] = _agrees_with_a_piece(count, x, w, dtype)
            if not self._agreeing[key]:
                return False
        return True


def dense_product(x: mx.array, w: Matrix, dtype: mx.Dtype) -> mx.array:
    """`linear` with unquantized weights, PIECE_ROWS rows at a time."""
    if w.nbytes <= TILE_BYTES:  # converted once for all pieces; the head is too large for that
        w = Matrix(DENSE, w.arrays[0].astype(working_dtype(x, dtype)))
    return in_equal_pieces(partial(native_linear, w=w, dtype=dtype), PIECE_ROWS, x)


def _as_batch(x: mx.array, w: Matrix, dtype: mx.Dtype) -> mx.array:
    """`linear` with quantized weights, on an even number of rows, as a batch of their two halves."""
    groups = x.shape[1] // w.shape[-1]
    halves = x.astype(working_dtype(x, dtype)).reshape(2, len(x) // 2, groups, -1).transpose(2, 0, 1, 3)
    stack = Matrix(w.format, *(array.reshape(groups, 1, *array.shape[-2:]) for array in w.arrays))
    products = mx.quantized_matmul(halves, stack.arrays[0], **stack.packing)
    return products.transpose(1, 2, 0, 3).reshape(len(x), -1).astype(dtype)


def _agrees_with_a_piece(rows: int, x: mx.array, w: Matrix, dtype: mx.Dtype) -> bool:
    """Whether a product of `rows` rows, with sizes like these, sums each of them as one of PIECE_ROWS rows does."""
    probe, matrix, _ = order_sensitive_inputs(LINEAR, (x, w, dtype))
    piece, whole = (_as_batch(mx.tile(probe, (count // len(probe), 1)), matrix, dtype) for count in (PIECE_ROWS, rows))
    return same_bits(whole, mx.tile(piece[: len(probe)], (rows // len(probe), 1)))


def _fault(result: mx.array, x: mx.array, w: Matrix) -> str | None:
    """What is wrong with some rows of a product, if anything. MLX's kernels have been wrong on some chips."""
    some = mx.array(evenly_spaced(len(x), MAX_DECODE_TOKENS))
    sample = x[some], w, result.dtype
    expected = expected_result(LINEAR, sample, result)
    mx.eval(expected)  # first, so that a failure upstream is not blamed on this product
    try:
        mx.eval(result)
    except FAILURES as error:
        return reason(error)
    return None if close(result[some], expected, sample, _SLACK) else "its rows differ from the same rows in a step"
