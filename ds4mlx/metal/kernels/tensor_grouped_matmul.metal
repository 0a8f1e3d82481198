// grouped_matmul.metal on the tensor units, for bfloat16 x. Each SIMD group makes 32 outputs for all of a group's choices.

#include "swiglu.h"
#include "tensor_grouped.h"

const uint lane = thread_index_in_simdgroup;
const device int* choices = groups + threadgroup_position_in_grid.y * 32;
const int first = int(threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup) * 32;
if (choices[0] < 0 || first >= A_OUTPUTS) return;

const int slot = slots[choices[0]], count = simd_sum(int(choices[lane] >= 0));
const int down = fragment_row(lane), quarter = fragment_quarter(lane);
size_t outputs[4];
uint rows[4];  // a place past the end repeats the last choice, and is not stored
UNROLL for (int i = 0; i < 4; i++) {
  outputs[i] = size_t(metal::max(slot, 0)) * A_OUTPUTS + metal::min(first + 8 * i + down, A_OUTPUTS - 1);
  rows[i] = uint(choices[metal::min(8 * i + down, count - 1)]) / CHOICES_PER_ROW;
}

float sums[32] = {0.0f};
if (slot >= 0) multiply_rows<A_FORMAT>(x, A_ARRAYS, count > 16, rows, outputs, lane, sums);
#ifdef B_OUTPUTS
float ups[32] = {0.0f};
if (slot >= 0) multiply_rows<B_FORMAT>(x, B_ARRAYS, count > 16, rows, outputs, lane, ups);
UNROLL for (int i = 0; i < 32; i++) sums[i] = clamped_swiglu(sums[i], ups[i]);
#endif

UNROLL for (int i = 0; i < 32; i++) {
  const int place = i / 16 * 16 + i / 4 % 2 * 8 + down, output = first + i / 8 % 2 * 16 + 4 * quarter + i % 4;
  if (place < count && output < A_OUTPUTS) y[size_t(choices[place]) * A_OUTPUTS + output] = X(sums[i]);
}
