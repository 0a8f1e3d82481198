// The loop of the grouped matmul on the tensor units: one SIMD group multiplies up to 32 rows of x by 32 of a matrix.
//
// It takes 128 columns at a time, as runs of 32. So a lane's weights of each matrix row share a scale, and it decodes
// them straight into registers. FP4 and FP8 weights are exact in bfloat16; affine ones are rounded to it, as by MLX.

#include "chunks.h"
#include "tensor_units.h"

// `rows` has this lane's four rows of x, eight apart in the group, and `outputs` its four rows of the matrix, counted
// through the stack. Adds to `sums` the fragments of the first 16 rows of x and, if `wide`, then those of the others.
template <int ENCODING, int BITS, int GROUP, typename Scales>
METAL_FUNC void multiply_rows(const device bfloat* x, const device uint* codes, Scales scales, Scales biases, bool wide,
                              const thread uint* rows, const thread size_t* outputs, uint lane, thread float* sums) {
  for (int block = 0; block < WIDTH; block += 128) {
    // Past the last column, x is zeros and the weights are any.
    const int run = block + 32 * fragment_quarter(lane);
    Chunk<BITS> chunks[4];
    UNROLL for (int d = 0; d < 4; d++) {
      load_chunk<ENCODING, BITS, GROUP>(codes, scales, biases, outputs[d], metal::min(run, WIDTH - 32) / 32, chunks[d]);
    }

    UNROLL for (int piece = 0; piece < 4; piece++) {
      bfloat weights[2][16];
      UNROLL for (int d = 0; d < 4; d++) {
        float values[8];
        decode_piece<ENCODING, BITS>(chunks[d], piece, values);
        place_octet(values, d % 2, weights[d / 2]);
      }
      UNROLL for (int tile = 0; tile < 2; tile++) {
        if (tile > 0 && !wide) continue;
        UNROLL for (int f = 0; f < 2; f++) {
          bfloat inputs[8];
          UNROLL for (int r = 0; r < 2; r++) {
            const size_t at = size_t(rows[2 * tile + r]) * WIDTH + metal::min(run, WIDTH - 32) + 8 * piece + 4 * f;
            const vec<bfloat, 4> v = *reinterpret_cast<const device vec<bfloat, 4>*>(x + at);
            UNROLL for (int j = 0; j < 4; j++) inputs[4 * r + j] = WIDTH % 128 == 0 || run < WIDTH ? v[j] : bfloat(0.0f);
          }
          tensor_multiply_add<true>(inputs, weights[0] + 8 * f, weights[1] + 8 * f, sums + 16 * tile);
        }
      }
    }
  }
}
