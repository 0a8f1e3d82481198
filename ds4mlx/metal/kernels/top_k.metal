// A threadgroup picks the KEPT best of one chunk (x) of one row's scores (y), by a radix select in base 2.
//
// It loads the chunk once into registers, as sort keys, and builds the KEPT-th highest from the top bit down, counting
// the keys that reach each guess. No histogram is needed, whose atomics would pile up on the few exponents in use.
// Each SIMD group holds consecutive columns, so a prefix sum then puts the winners in ascending order.
#include "reductions.h"
#include "vectors.h"

// A thread holds `held` keys, which is not a constant, so that one compile serves every length of context.
#define EACH_KEY(i) \
  UNROLL for (int batch = 0; batch < PER_THREAD; batch += 8) if (batch < held) UNROLL for (int i = batch; i < batch + 8; i++)

const uint index = thread_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint group = simdgroup_index_in_threadgroup, count = scores_shape[1];
const int held = min(int(count + 8 * THREADS - 1) / (8 * THREADS) * 8, PER_THREAD);
const uint first = (threadgroup_position_in_grid.x * THREADS + group * 32) * held + lane;
const size_t row = threadgroup_position_in_grid.y;
const size_t output = (row * threadgroups_per_grid.x + threadgroup_position_in_grid.x) * KEPT;
threadgroup uint scratch[3][THREADS / 32];  // two that rounds use in turn, and one for the end

uint keys[PER_THREAD];
EACH_KEY(i) {
  const float score = first + 32 * i < count ? scores[row * count + first + 32 * i] : -INFINITY;
  keys[i] = score > -INFINITY ? sort_key(score) : 0u;
}

uint threshold = 0;
for (int bit = 31; bit >= 0; bit--) {
  const uint guess = threshold | (1u << bit);
  uint reach = 0;
  EACH_KEY(i) reach += uint(keys[i] >= guess);
  reach = group_sum(reach, scratch[bit % 2], index);
  if (reach >= KEPT) threshold = guess;
  if (reach == KEPT) break;
}
threshold = max(threshold, 1u);

// Two tallies share a word, to share its SIMD sums: keys above the threshold, and in the high half, keys equal to it.
constexpr uint ABOVE = 1, TIED = 1 << 16;
uint tally = 0;
EACH_KEY(i) tally += keys[i] > threshold ? ABOVE : keys[i] == threshold ? TIED : 0u;
tally = group_sum(tally, scratch[2], index);
const uint ties_kept = min(KEPT - tally % TIED, tally / TIED);

uint earlier = 0;
for (uint g = 0; g < group; g++) earlier += scratch[2][g];
EACH_KEY(i) {
  const uint own = keys[i] > threshold ? ABOVE : keys[i] == threshold ? TIED : 0u;
  const uint before = earlier + simd_prefix_exclusive_sum(own), column = first + 32 * i;
  earlier = simd_shuffle(before + own, ushort(31));
  if (own == ABOVE || (own == TIED && before / TIED < ties_kept)) {
    const size_t slot = output + before % TIED + min(before / TIED, ties_kept);
    int id = int(column);
    if (block_size > 0) id = blocks[row * blocks_shape[1] + id / block_size] * block_size + id % block_size;
    ids[slot] = id;
    kept[slot] = scores[row * count + column];
  }
}
for (uint slot = tally % TIED + ties_kept + index; slot < KEPT; slot += THREADS) {
  ids[output + slot] = -1;
  kept[output + slot] = -INFINITY;
}
