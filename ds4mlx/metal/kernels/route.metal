// One SIMD group for each row. A lane keeps the scores of PER_LANE consecutive experts in registers.
#include "reductions.h"
#include "vectors.h"
#include "route.h"

const uint lane = thread_index_in_simdgroup;
const size_t row = threadgroup_position_in_grid.x;
auto own_logits = logits + row * EXPERTS;
device int* own_experts = experts + row * CHOSEN;
device float* own_weights = weights + row * CHOSEN;
float total = 0.0f;

#if GIVEN
for (uint i = lane; i < CHOSEN; i += 32) total += affinity(own_logits[given[row * CHOSEN + i]]);
const float factor = weight_factor(simd_sum(total));
for (uint i = lane; i < CHOSEN; i += 32) {
  const int expert = int(given[row * CHOSEN + i]);
  own_experts[i] = expert;
  own_weights[i] = affinity(own_logits[expert]) * factor;
}
#else
constexpr int PER_LANE = (EXPERTS + 31) / 32;
const uint first = lane * PER_LANE;
float scores[PER_LANE];
uint keys[PER_LANE];  // 0 for an expert that is taken, or past the last
UNROLL for (int i = 0; i < PER_LANE; i++) {
  const bool exists = first + i < EXPERTS;
  scores[i] = exists ? affinity(own_logits[first + i]) : 0.0f;
  keys[i] = exists ? sort_key(scores[i] + float(bias[first + i])) : 0u;
}

uint taken = 0;
for (int choice = 0; choice < CHOSEN; choice++) {
  uint best = 0, place = 0;
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    place = keys[i] > best ? uint(i) : place;
    best = max(best, keys[i]);
  }
  const uint peak = simd_max(best);
  const bool wins = simd_min(best == peak ? lane : 32u) == lane;
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    if (wins && place == uint(i)) {
      keys[i] = 0;
      total += scores[i];
      taken++;
    }
  }
}

// Lanes hold ascending experts, so counting the earlier lanes' winners sorts the output.
const float factor = weight_factor(simd_sum(total));
uint slot = simd_prefix_exclusive_sum(taken);
UNROLL for (int i = 0; i < PER_LANE; i++) {
  if (first + i < EXPERTS && keys[i] == 0) {
    own_experts[slot] = int(first + i);
    own_weights[slot] = scores[i] * factor;
    slot++;
  }
}
#endif
