// The loop of every matvec kernel: one SIMD group multiplies ROWS rows of x by a tile of a matrix's rows.
//
// A matrix row of WIDTH weights is cut into chunks of about 16 bytes. LANES neighbouring lanes take neighbouring
// chunks, so that together they load whole cache lines. Each lane does so for DEPTH matrix rows, which share its loads
// of x and keep that many loads in flight, and uses each weight for all rows of x before it goes on.
//
// A sum's order depends on LANES and SIMDS, never on ROWS or DEPTH. Every product is an explicit fma, which leaves
// the compiler nothing to contract: so a row's bits depend neither on the other rows nor on tuning.

#include "weights.h"

#define TILE (32 / LANES * DEPTH)
#ifdef B_OUTPUTS
#define WHOLE_TILES (A_OUTPUTS % TILE == 0 && B_OUTPUTS % TILE == 0)
#else
#define WHOLE_TILES (A_OUTPUTS % TILE == 0)
#endif

// Which rows of x, X_STRIDE apart, a SIMD group multiplies: the first `count` of `index`.
struct Rows {
  uint count;
  uint index[ROWS];
};

METAL_FUNC Rows all_rows() {
  Rows rows;
  rows.count = ROWS;
  UNROLLED for (int row = 0; row < ROWS; row++) rows.index[row] = row;
  return rows;
}

// Adds the products of SPAN columns, which are summed first and then scaled. At 8 rows and a depth of 4 that keeps 32
// sums, 8 inputs, and 32 registers of weights: 64 halves or 32 floats.
template <int SPAN>
METAL_FUNC void add_span(const device X* x, const thread Rows& rows, const thread float* weights,
                         const thread float* factors, thread float* sums) {
  UNROLLED for (uint row = 0; row < ROWS; row++) {
    if (row > 0 && row >= rows.count) continue;
    float unscaled[DEPTH] = {0};
    UNROLLED for (int column = 0; column < SPAN; column += 8) {
      uint words[8];
      float inputs[8];
      load_words<2 * sizeof(X)>((const device uint*)(x + rows.index[row] * X_STRIDE + column), words);
      decode<X_ENCODING, 1>(words, 0, 1.0f, 0.0f, inputs);
      UNROLLED for (int d = 0; d < DEPTH; d++) {
        UNROLLED for (int i = 0; i < 8; i++) {
          unscaled[d] = metal::fma(weights[d * SPAN + column + i], inputs[i], unscaled[d]);
        }
      }
    }
    UNROLLED for (int d = 0; d < DEPTH; d++) {
      sums[row * DEPTH + d] = metal::fma(unscaled[d], factors[d], sums[row * DEPTH + d]);
    }
  }
}

// Writes `products`, [ROWS, TILE], for the tile that starts at matrix row `first`, counted through the whole stack.
// Only `count` rows are left from there; with none, the products are zeros. The SIMD group takes share `part` of
// `parts` of the columns. Scales and biases are of any pointer type, as MLX puts tiny arrays in constant memory.
// Packed scales have their exceptions in place of biases. SCALE_ROWS rows share their scales: either one, or a
// multiple of TILE.
template <int ENCODING, int BITS, int GROUP, int SCALE_ROWS, typename Weight, typename Scales>
METAL_FUNC void multiply(const device X* x, const thread Rows& rows, const device Weight* matrix, Scales scales,
                         Scales biases, size_t first, uint count, uint part, uint parts, uint lane,
                         threadgroup float* products) {
  constexpr bool microscaled = ENCODING == MXFP8 || ENCODING == MXFP4 || ENCODING == PACKED_MXFP4;
  constexpr int columns = BITS >= 16 ? 8 : BITS == 8 ? 16 : 32, words = columns * BITS / 32, chunks = WIDTH / columns;
  constexpr int span = microscaled ? 16 : 8;
  const uint mine = lane / LANES * DEPTH, start = part * LANES + lane % LANES, stride = parts * LANES;
  const uint end = count > 0 ? chunks : 0;
  const device uint* codes = (const device uint*)matrix + ((first + mine) * chunks + start) * words;
  x += start * columns;
  if (microscaled || ENCODING == AFFINE) scales += scale_index<ENCODING, GROUP>((first + mine) / SCALE_ROWS, 0);
  if (ENCODING == AFFINE) biases += scale_index<ENCODING, GROUP>(first + mine, 0);

  float sums[ROWS * DEPTH] = {0};
  for (uint chunk = start; chunk < end; chunk += stride, codes += stride * words, x += stride * columns) {
    const uint group = chunk / (GROUP / columns);
    uint packed[DEPTH * words], stored[DEPTH];
    float scale[DEPTH], bias[DEPTH], factors[DEPTH];
    UNROLLED for (int d = 0; d < DEPTH; d++) {
      // Rows past the matrix's end repeat its last. In whole tiles, a lane's loads are at constant offsets.
      const int row = WHOLE_TILES ? d : metal::min(d, int(count - mine) - 1);
      const int at = scale_index<ENCODING, GROUP>(SCALE_ROWS == 1 ? row : 0, int(group));
      load_words<words>(codes + row * chunks * words, packed + d * words);
      stored[d] = microscaled ? uint(scales[at]) : 0u;
      scale[d] = ENCODING == AFFINE ? float(scales[at]) : 1.0f;
      bias[d] = ENCODING == AFFINE ? float(biases[at]) : 0.0f;
    }
    // Apart from the loads, so that none of them waits behind the branch of an exception.
    UNROLLED for (int d = 0; d < DEPTH; d++) {
      factors[d] = microscaled ? e8m0_scale<ENCODING>(stored[d], group, biases) : 1.0f;
    }
    UNROLLED for (int column = 0; column < columns; column += span) {
      float weights[DEPTH * span];
      UNROLLED for (int i = 0; i < DEPTH * span; i += 8) {
        const int d = i / span;
        decode<ENCODING, BITS>(packed + d * words, (column + i % span) / 8, scale[d], bias[d], weights + i);
      }
      add_span<span>(x + column, rows, weights, factors, sums);
    }
  }

  UNROLLED for (int i = 0; i < ROWS * DEPTH; i++) {
    UNROLLED for (ushort step = LANES / 2; step > 0; step /= 2) sums[i] += simd_shuffle_down(sums[i], step);
  }
  if (lane % LANES == 0) {
    UNROLLED for (int i = 0; i < ROWS * DEPTH; i++) products[i / DEPTH * TILE + mine + i % DEPTH] = sums[i];
  }
}

// Product `i` of a tile whose columns the threadgroup's SIMD groups have shared: `parts` is [SIMDS, ROWS, TILE].
METAL_FUNC float whole(const threadgroup float* parts, uint i) {
  float sum = parts[i];
  UNROLLED for (int part = 1; part < SIMDS; part++) sum += parts[part * ROWS * TILE + i];
  return sum;
}
