// The second half of hc_input. Each row (y) has two threadgroups, which run side by side: x = 0 makes the new
// coefficients, with a lane for each row of Sinkhorn's matrix, and x = 1 the normed input.
#include "hyper.h"
#include "reductions.h"

constexpr int SLICES = DIM / SLICE, GROUPS = THREADS / 32, PER_THREAD = (DIM / 4 + THREADS - 1) / THREADS;
const int index = thread_index_in_threadgroup, lane = thread_index_in_simdgroup;
const int group = simdgroup_index_in_threadgroup;
const size_t row = threadgroup_position_in_grid.y;
const bool makes_input = threadgroup_position_in_grid.x == 1;
threadgroup float z[MIXES];
threadgroup float scratch[GROUPS];

if (!(makes_input && READ_GIVEN)) {
  auto own = shares + row * (MIXES + 1) * SLICES;
  float squares = 0.0f;
  for (int s = lane; s < SLICES; s += 32) squares += own[MIXES * SLICES + s];
  const float inverse_rms = precise::rsqrt(simd_sum(squares) / (STREAMS * DIM) + NORM_EPS);
  for (int m = group; m < (makes_input ? STREAMS : MIXES); m += GROUPS) {
    float sum = 0.0f;
    for (int s = lane; s < SLICES; s += 32) sum += own[m * SLICES + s];
    sum = simd_sum(sum);
    if (lane == 0) z[m] = sum * inverse_rms * scale[min(m / STREAMS, 2)] + base[m];
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

if (makes_input) {
  float coefficients[STREAMS];
  UNROLL for (int i = 0; i < STREAMS; i++) {
#if READ_GIVEN
    coefficients[i] = pre[row * STREAMS + i];
#else
    coefficients[i] = logistic(z[i]) + EPS;
#endif
  }
  float4 sums[PER_THREAD];
  float squares = 0.0f;
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    const int channel = 4 * (i * THREADS + index);
    sums[i] = channel < DIM ? read_streams(streams + row * STREAMS * DIM + channel, coefficients) : float4(0.0f);
    squares += dot(sums[i], sums[i]);
  }
  const float inverse_rms = precise::rsqrt(group_sum(squares, scratch, index) / DIM + NORM_EPS);
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    const int channel = 4 * (i * THREADS + index);
    if (channel < DIM) store4(x + row * DIM + channel, sums[i] * inverse_rms * load4(norm + channel));
  }
} else if (group == 0) {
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
}
