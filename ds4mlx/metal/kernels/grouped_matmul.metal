// A prompt's products with its routed experts: y = x a^T or, with two matrices, the clamped SwiGLU of both products.
//
// Threadgroup (band, group) takes one row of `groups`: up to 32 choices of the same slot, padded with -1. Each of its
// SIMDS SIMD groups makes 8 * DEPTH outputs for all of them, 8 * TILES choices at a time while there are enough, and
// then 8. Choice c reads row c / CHOICES_PER_ROW of x, and writes row c of y. Slot -1 gives zeros.

#include "grouped.h"
#include "swiglu.h"

const uint lane = thread_index_in_simdgroup;
const device int* choices = groups + threadgroup_position_in_grid.y * 32;
const int first = int(threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup) * 8 * DEPTH;
if (choices[0] < 0 || first >= A_OUTPUTS) return;

const int slot = slots[choices[0]], count = simd_sum(int(choices[lane] >= 0));
const int down = fragment_row(lane), across = fragment_column(lane);
size_t outputs[DEPTH];
UNROLLED for (int d = 0; d < DEPTH; d++) {
  outputs[d] = size_t(metal::max(slot, 0)) * A_OUTPUTS + metal::min(first + 8 * d + down, A_OUTPUTS - 1);
}

for (int done = 0; done < count;) {
  const bool wide = count - done > 8 * (TILES - 1);
  const int end = metal::min(done + (wide ? 8 * TILES : 8), count);
  uint rows[2 * TILES];  // a place past the end repeats the last choice, and is not stored
  UNROLLED for (int r = 0; r < 2 * TILES; r++) {
    rows[r] = uint(choices[metal::min(done + r / 2 * 8 + across + r % 2, end - 1)]) / CHOICES_PER_ROW;
  }

  float2 sums[TILES * DEPTH];
  UNROLLED for (int i = 0; i < TILES * DEPTH; i++) sums[i] = float2(0.0f);
  if (slot >= 0) multiply_rows<A_FORMAT>(x, A_ARRAYS, wide, rows, outputs, lane, sums);
#ifdef B_OUTPUTS
  float2 ups[TILES * DEPTH];
  UNROLLED for (int i = 0; i < TILES * DEPTH; i++) ups[i] = float2(0.0f);
  if (slot >= 0) multiply_rows<B_FORMAT>(x, B_ARRAYS, wide, rows, outputs, lane, ups);
  UNROLLED for (int i = 0; i < TILES * DEPTH; i++) {
    sums[i] = float2(clamped_swiglu(sums[i].x, ups[i].x), clamped_swiglu(sums[i].y, ups[i].y));
  }
#endif

  UNROLLED for (int r = 0; r < 2 * TILES; r++) {
    const int place = done + r / 2 * 8 + across + r % 2;
    UNROLLED for (int d = 0; d < DEPTH; d++) {
      const int output = first + 8 * d + down;
      if (place < end && output < A_OUTPUTS) {
        y[size_t(choices[place]) * A_OUTPUTS + output] = X(sums[r / 2 * DEPTH + d][r % 2]);
      }
    }
  }
  done = end;
}
