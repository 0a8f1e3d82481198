// One threadgroup for each stream (x) of each row (y), with threads across the channels.
#include "reductions.h"
#include "vectors.h"

const int index = thread_index_in_threadgroup, stream = threadgroup_position_in_grid.x;
const size_t row = threadgroup_position_in_grid.y, at = (row * STREAMS + stream) * DIM;
const device Projected* key = projected + (row * (STREAMS + 1) + stream) * DIM;
const device Projected* value = projected + (row * (STREAMS + 1) + STREAMS) * DIM;
threadgroup float scratch[3][THREADS / 32];

float match = 0.0f, stream_squares = 0.0f, key_squares = 0.0f;
for (int channel = 4 * index; channel < DIM; channel += 4 * THREADS) {
  const float4 x = load4(streams + at + channel), k = load4(key + channel);
  match += dot(x * load4(weight + stream * DIM + channel), k);
  stream_squares += dot(x, x);
  key_squares += dot(k, k);
}
match = group_sum(match, scratch[0], index);
match *= precise::rsqrt(group_sum(stream_squares, scratch[1], index) / DIM + NORM_EPS);
match *= precise::rsqrt(group_sum(key_squares, scratch[2], index) / DIM + NORM_EPS);

const float root = precise::sqrt(max(abs(match) * precise::rsqrt(float(DIM)), 1e-6f));
const float gate = logistic(match < 0.0f ? -root : root);
for (int channel = 4 * index; channel < DIM; channel += 4 * THREADS) {
  store4(written + at + channel, load4(streams + at + channel) + gate * load4(value + channel));
}
