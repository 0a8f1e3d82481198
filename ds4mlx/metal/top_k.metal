// A threadgroup picks the KEPT best of one chunk (x) of one row's scores (y), by a radix select in base 2.
//
// It loads the chunk once into registers, as sort keys, and builds the KEPT-th highest from the top bit down, counting
// the keys that reach each guess. No histogram is needed, whose atomics would pile up on the few exponents in use.
// Each SIMD group holds consecutive columns, so a prefix sum then puts the winners in ascending order.
#include "reductions.h"
#include "vectors.h"

const uint index = thread_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint group = simdgroup_index_in_threadgroup, count = scores_shape[1];
const uint first = threadgroup_position_in_grid.x * THREADS * PER_THREAD + group * 32 * PER_THREAD + lane;
const size_t row = threadgroup_position_in_grid.y;
const size_t output = (row * threadgroups_per_grid.x + threadgroup_position_in_grid.x) * KEPT;
threadgroup uint scratch[3][THREADS / 32];  // two that rounds use in turn, and one for the end

uint keys[PER_THREAD];
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  const float score = first + 32 * i < count ? scores[row * count + first + 32 * i] : -INFINITY;
  keys[i] = score > -INFINITY ? sort_key(score) : 0u;
}

uint threshold = 0;
for (int bit = 31; bit >= 0; bit--) {
  const uint guess = threshold | (1u << bit);
  uint reach = 0;
  UNROLL for (int i = 0; i < PER_THREAD; i++) reach += uint(keys[i] >= guess);
  reach = group_sum(reach, scratch[bit % 2], index);
  if (reach >= KEPT) threshold = guess;
  if (reach == KEPT) break;
}
threshold = max(threshold, 1u);

// Two tallies share a word, to share its SIMD sums: keys above the threshold, and in the high half, keys equal to it.
constexpr uint ABOVE = 1, TIED = 1 << 16;
uint tally = 0;
UNROLL for (int i = 0; i < PER_THREAD; i++) tally += keys[i] > threshold ? ABOVE : keys[i] == threshold ? TIED : 0u;
tally = group_sum(tally, scratch[2], index);
const uint ties_kept = min(KEPT - tally % TIED, tally / TIED);

uint earlier = 0;
for (uint g = 0; g < group; g++) earlier += scratch[2][g];
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  const uint own = keys[i] > threshold ? ABOVE : keys[i] == threshold ? TIED : 0u;
  const uint before = earlier + simd_prefix_exclusive_sum(own), column = first + 32 * i;
  earlier = simd_shuffle(before + own, ushort(31));
  if (own == ABOVE || (own == TIED && before / TIED < ties_kept)) {
    const size_t slot = output + before % TIED + min(before / TIED, ties_kept);
#if BLOCK_SIZE
    ids[slot] = blocks[row * blocks_shape[1] + column / BLOCK_SIZE] * BLOCK_SIZE + int(column % BLOCK_SIZE);
#else
    ids[slot] = int(column);
#endif
    kept[slot] = scores[row * count + column];
  }
}
for (uint slot = tally % TIED + ties_kept + index; slot < KEPT; slot += THREADS) {
  ids[output + slot] = -1;
  kept[output + slot] = -INFINITY;
}
