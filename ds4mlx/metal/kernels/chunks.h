// 32 consecutive weights of a matrix row, which share a scale, as the grouped matmuls hold them in a lane's registers.

#include "weights.h"

template <int BITS>
struct Chunk {
  uint words[BITS];
  float scale, bias;
};

// Loads chunk `index` of a `row` that is counted through the stack.
template <int ENCODING, int BITS, int GROUP, typename Scales>
METAL_FUNC void load_chunk(const device uint* codes, Scales scales, Scales biases, size_t row, uint index,
                           thread Chunk<BITS>& chunk) {
  load_words<BITS>(codes + (row * (WIDTH / 32) + index) * BITS, chunk.words);
  const uint group = index / (GROUP / 32);
  const size_t at = scale_index<ENCODING, GROUP>(row, group);
  chunk.scale = ENCODING == AFFINE ? float(scales[at]) : e8m0_scale<ENCODING>(uint(scales[at]), group, biases);
  chunk.bias = ENCODING == AFFINE ? float(biases[at]) : 0.0f;
}

// Weights 8 * piece to 8 * piece + 7 of a chunk, scaled.
template <int ENCODING, int BITS>
METAL_FUNC void decode_piece(const thread Chunk<BITS>& chunk, int piece, thread float* values) {
  decode<ENCODING, BITS>(chunk.words, piece, chunk.scale, chunk.bias, values);
  UNROLLED for (int i = 0; i < 8; i++) values[i] *= ENCODING == AFFINE ? 1.0f : chunk.scale;
}
