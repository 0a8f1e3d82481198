// The mixer's projection. A threadgroup takes SLICE channels of every stream (x) for up to MAX_DECODE_TOKENS rows (y).
// It applies any pending write, then gives its slice's share of the mixer's MIXES products and of the sum of squares.
// Each SIMD group keeps its rows of `fn` in registers, so a step loads them once however many rows it has.
#include "hyper.h"

constexpr int SLICES = DIM / SLICE, QUADS = STREAMS * SLICE / 4, GROUPS = THREADS / 32;
constexpr int PER_LANE = (QUADS + 31) / 32, PER_GROUP = (MIXES + GROUPS - 1) / GROUPS;
const int lane = thread_index_in_simdgroup, group = simdgroup_index_in_threadgroup;
const int slice = threadgroup_position_in_grid.x, first_row = threadgroup_position_in_grid.y * MAX_DECODE_TOKENS;
const int rows = min(streams_shape[0] - first_row, MAX_DECODE_TOKENS);
threadgroup float4 values[MAX_DECODE_TOKENS * QUADS];

// These come from main memory: ask for them first, so that the write hides the wait.
float4 weights[PER_GROUP][PER_LANE];
UNROLL for (int m = 0; m < PER_GROUP; m++) {
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    const int output = m * GROUPS + group, quad = i * 32 + lane;
    const int at = (output * STREAMS + 4 * quad / SLICE) * DIM + slice * SLICE + 4 * quad % SLICE;
    weights[m][i] = output < MIXES && quad < QUADS ? load4(fn + at) : float4(0.0f);
  }
}

for (int i = thread_index_in_threadgroup; i < rows * QUADS; i += THREADS) {
  const int j = 4 * (i % QUADS) / SLICE, channel = slice * SLICE + 4 * i % SLICE;
  const size_t row = first_row + i / QUADS, at = row * STREAMS * DIM + channel;
#if WRITES
  const float4 stream =
      write_stream(j, streams + at, y + row * DIM + channel, post + row * STREAMS, comb + row * STREAMS * STREAMS);
  store4(written + at + j * DIM, stream);
#else
  const float4 stream = load4(streams + at + j * DIM);
#endif
  values[i] = stream;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int r = 0; r < rows; r++) {
  float products[PER_GROUP] = {0.0f}, squares = 0.0f;
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    if (i * 32 + lane < QUADS) {
      const float4 v = values[r * QUADS + i * 32 + lane];
      squares += dot(v, v);
      UNROLL for (int m = 0; m < PER_GROUP; m++) products[m] += dot(weights[m][i], v);
    }
  }
  device float* own = shares + size_t(first_row + r) * (MIXES + 1) * SLICES + slice;
  UNROLL for (int m = 0; m < PER_GROUP; m++) {
    const int output = m * GROUPS + group;
    const float sum = simd_sum(products[m]);
    if (lane == 0 && output < MIXES) own[output * SLICES] = sum;
  }
  if (group == 0) {
    squares = simd_sum(squares);
    if (lane == 0) own[MIXES * SLICES] = squares;
  }
}
