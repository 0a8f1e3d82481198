// The new pre, post and comb, from hc_project's shares. A threadgroup takes one row (x), and its first SIMD group runs
// Sinkhorn with a lane for each row of the matrix.
#include "mixer.h"
#include "vectors.h"

const int index = thread_index_in_threadgroup, lane = thread_index_in_simdgroup;
const size_t row = threadgroup_position_in_grid.x;
threadgroup float z[MIXES];
mixer_logits(shares + row * (MIXES + 1) * SLICES, scale, base, MIXES, index, z);
if (index >= 32) return;

// Spare lanes repeat the last row, so that their arithmetic stays finite, and add nothing to the columns.
const bool holds_row = lane < STREAMS;
const int from = min(lane, STREAMS - 1);
float c[STREAMS], peak = -INFINITY, total = 0.0f;
UNROLL for (int j = 0; j < STREAMS; j++) {
  c[j] = z[(2 + from) * STREAMS + j];
  peak = max(peak, c[j]);
}
UNROLL for (int j = 0; j < STREAMS; j++) {
  c[j] = precise::exp(c[j] - peak);
  total += c[j];
}
UNROLL for (int j = 0; j < STREAMS; j++) c[j] = c[j] / total + EPS;

// This chain of dependent divisions is the longest path through the kernel, and each corrects the last one's error.
for (int iteration = 0; iteration < ITERATIONS; iteration++) {
  const float row_factor = iteration == 0 ? 1.0f : fast::divide(1.0f, total + EPS);
  total = 0.0f;
  UNROLL for (int j = 0; j < STREAMS; j++) {
    c[j] *= row_factor;
    c[j] = fast::divide(c[j], simd_sum(holds_row ? c[j] : 0.0f) + EPS);
    total += c[j];
  }
}
if (holds_row) {
  const size_t at = row * STREAMS + lane;
  next_read[at] = logistic(z[lane]) + EPS;
  next_gain[at] = 2.0f * logistic(z[STREAMS + lane]);
  UNROLL for (int j = 0; j < STREAMS; j++) next_carry[at * STREAMS + j] = c[j];
}
