// One draft. A SIMD group takes 32 tokens: it multiplies their rows of the head by the last draft's embedding, one
// row at a time, and lane i keeps the i-th product. The earlier drafts' results are copied along, which adds 3% to
// the traffic and saves the launches of a concatenation.
#include "markov.h"

constexpr int PER_LANE = (RANK / 4 + 31) / 32;
const uint index = thread_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint token = thread_position_in_grid.x, part = threadgroup_position_in_grid.x;
threadgroup uint2 scratch[2][THREADS / 32];

#if FOLLOWS
const uint draft = earlier_logits_shape[0];
const size_t last = winner(earlier_bids + (draft - 1) * 2 * PARTS, scratch[0], index);
for (uint d = 0; d < draft; d++) {
  if (token < VOCAB) biased[d * VOCAB + token] = earlier_logits[d * VOCAB + token];
  if (index < 2) bids[2 * (d * PARTS + part) + index] = earlier_bids[2 * (d * PARTS + part) + index];
}
#else
const uint draft = 0;
const size_t last = first[0];
#endif

float4 memory[PER_LANE];
UNROLL for (int i = 0; i < PER_LANE; i++) {
  const uint channel = 4 * (32 * i + lane);
  memory[i] = channel < RANK ? load4(embed + last * RANK + channel) : float4(0.0f);
}

float logit = 0.0f;
for (uint batch = 0; batch < 32; batch += 4) {  // four rows' loads are in flight at once
  float products[4] = {0.0f};
  UNROLL for (int r = 0; r < 4; r++) {
    const size_t row = token - lane + batch + r;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      const uint channel = 4 * (32 * i + lane);
      if (row < VOCAB && channel < RANK) products[r] += dot(load4(head + row * RANK + channel), memory[i]);
    }
  }
  UNROLL for (int r = 0; r < 4; r++) {
    const float product = simd_sum(products[r]);
    if (lane == batch + r) logit = product;
  }
}

uint key = 0;
if (token < VOCAB) {
  logit += logits[draft * VOCAB + token];
  biased[draft * VOCAB + token] = logit;
#if NOISY
  logit += noise[draft * VOCAB + token];
#endif
  key = sort_key(logit);
}
const uint2 best = best_bid(uint2(key, token), scratch[1], index);
if (index < 2) bids[2 * (draft * PARTS + part) + index] = index == 0 ? best.x : best.y;
