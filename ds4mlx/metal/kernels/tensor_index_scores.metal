// Prefill's index scores on the tensor units. A SIMD group scores KEYS keys (y) for one row (x). It keeps the queries
// of 32 heads in registers, and takes the keys past them 16 at a time. Both are exact in bfloat16.
#include "formats.h"
#include "tensor_units.h"

constexpr int RUN = WIDTH / 4;
const int down = fragment_row(thread_index_in_simdgroup), quarter = fragment_quarter(thread_index_in_simdgroup);
const size_t row = threadgroup_position_in_grid.x;
const int first_column = int(threadgroup_position_in_grid.y * (THREADS / 32) + simdgroup_index_in_threadgroup) * KEYS;
const int end = min(first_column + KEYS, int(count));
if (first_column >= end) return;

for (int first_head = 0; first_head < HEADS; first_head += 32) {
  bfloat query[2][2 * RUN];
  UNROLL for (int h = 0; h < 4; h++) {
    const size_t head = row * HEADS + min(first_head + 8 * h + down, HEADS - 1);
    UNROLL for (int i = 0; i < RUN; i += 8) {
      float values[8];
      decode_octet<FORMAT(KEY)>(queries + head * KEY_BYTES, quarter * RUN + i, values);
      place_octet(values, h % 2, query[h / 2] + 2 * i);
    }
  }
  float weight[8];  // of the heads whose products this lane gets; those past the last have none
  UNROLL for (int i = 0; i < 8; i++) {
    const int head = first_head + i / 4 * 16 + 4 * quarter + i % 4;
    weight[i] = head < HEADS ? weights[row * HEADS + head] : 0.0f;
  }

  for (int first = first_column; first < end; first += 16) {
    int ids[2];
    UNROLL for (int k = 0; k < 2; k++) {
      const int column = first + 8 * k + down;
      int id = column < end ? column : -1;
#if BLOCK_SIZE
      if (id >= 0) id = blocks[row * (count / BLOCK_SIZE) + column / BLOCK_SIZE] * BLOCK_SIZE + column % BLOCK_SIZE;
#endif
      ids[k] = id < visible[row] ? id : -1;
    }

    float dots[16] = {0.0f};
    if (simd_any(ids[0] >= 0 || ids[1] >= 0)) {
      UNROLL for (int i = 0; i < RUN; i += 8) {
        bfloat key[16];
        UNROLL for (int k = 0; k < 2; k++) {
          float values[8] = {0.0f};
          if (ids[k] >= 0) decode_octet<FORMAT(KEY)>(keys + size_t(ids[k]) * KEY_BYTES, quarter * RUN + i, values);
          place_octet(values, k, key);
        }
        UNROLL for (int f = 0; f < 16; f += 8) {
          tensor_multiply_add<true>(key + f, query[0] + 2 * i + f, query[1] + 2 * i + f, dots);
        }
      }
    }

    UNROLL for (int k = 0; k < 2; k++) {
      const int column = first + 8 * k + down;
      float score = 0.0f;
      UNROLL for (int i = 0; i < 8; i++) score = fma(weight[i], max(dots[i / 4 * 8 + 4 * k + i % 4], 0.0f), score);
      score = row_sum(score);
      if (quarter == 0 && column < end) {
        if (first_head > 0) score += scores[row * count + column];
        scores[row * count + column] = ids[k] >= 0 ? score : -INFINITY;
      }
    }
  }
}
