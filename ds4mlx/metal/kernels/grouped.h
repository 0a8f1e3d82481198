// The loop of the grouped matmul: one SIMD group multiplies 8 * TILES rows of x by 8 * DEPTH rows of a matrix.
//
// It takes 128 columns at a time, as fragments.h's runs of 16. So a lane holds 32 consecutive weights of each of its
// matrix rows, which share a scale, and decodes them straight into registers: no threadgroup memory, and no barrier.
//
// A sum's order depends on neither TILES nor DEPTH, nor on the other rows of x.

#include "chunks.h"
#include "fragments.h"

// `rows` has this lane's two rows of x in each tile, and `outputs` its rows of the matrix, counted through the stack.
// Adds to `sums`, [tiles, DEPTH], the products of those rows.
template <int ENCODING, int BITS, int GROUP, int tiles, typename Scales>
METAL_FUNC void multiply_tiles(const device X* x, const device uint* codes, Scales scales, Scales biases,
                               const thread uint* rows, const thread size_t* outputs, uint lane, thread float2* sums) {
  for (int block = 0; block < WIDTH; block += 128) {
    // Past the last column, x is zeros and the weights are any.
    const int index = metal::min(block / 32 + fragment_column(lane) / 2, WIDTH / 32 - 1);
    const int run = block + 16 * fragment_row(lane);
    Chunk<BITS> chunks[DEPTH];
    UNROLLED for (int d = 0; d < DEPTH; d++) {
      load_chunk<ENCODING, BITS, GROUP>(codes, scales, biases, outputs[d], index, chunks[d]);
    }

    UNROLLED for (int piece = 0; piece < 2; piece++) {
      float inputs[2 * tiles * 8];
      UNROLLED for (int r = 0; r < 2 * tiles; r++) {
        uint words[8] = {0};
        if (WIDTH % 128 == 0 || run < WIDTH) {
          load_words<2 * sizeof(X)>((const device uint*)(x + size_t(rows[r]) * WIDTH + run + 8 * piece), words);
        }
        decode<X_ENCODING, 1>(words, 0, 1.0f, 0.0f, inputs + 8 * r);
      }
      UNROLLED for (int d = 0; d < DEPTH; d++) {
        float weights[16];
        decode_piece<ENCODING, BITS>(chunks[d], piece, weights);
        decode_piece<ENCODING, BITS>(chunks[d], piece + 2, weights + 8);
        UNROLLED for (int i = 0; i < 8; i++) {
          const float2 left = float2(weights[i], weights[8 + i]);
          UNROLLED for (int t = 0; t < tiles; t++) {
            const float2 right = float2(inputs[16 * t + i], inputs[16 * t + 8 + i]);
            sums[t * DEPTH + d] = multiply_add(left, right, sums[t * DEPTH + d]);
          }
        }
      }
    }
  }
}

// The same for all TILES tiles if `wide`, and else for the first.
template <int ENCODING, int BITS, int GROUP, typename Scales>
METAL_FUNC void multiply_rows(const device X* x, const device uint* codes, Scales scales, Scales biases, bool wide,
                              const thread uint* rows, const thread size_t* outputs, uint lane, thread float2* sums) {
  if (TILES > 1 && wide) {
    multiply_tiles<ENCODING, BITS, GROUP, TILES>(x, codes, scales, biases, rows, outputs, lane, sums);
  } else {
    multiply_tiles<ENCODING, BITS, GROUP, 1>(x, codes, scales, biases, rows, outputs, lane, sums);
  }
}
