// The chain's argmax takes two launches: each threadgroup of one leaves its best, and the next finds the best of those.
#include "reductions.h"
#include "vectors.h"

// A bid is (sort key, token). The higher key wins, then the lower token.
METAL_FUNC uint2 better(uint2 a, uint2 b) { return b.x > a.x || (b.x == a.x && b.y < a.y) ? b : a; }

// The best bid in the threadgroup, for all its threads. Each use needs its own `scratch`.
METAL_FUNC uint2 best_bid(uint2 bid, threadgroup uint2* scratch, uint index) {
  const uint key = simd_max(bid.x), token = simd_min(bid.x == key ? bid.y : 0xffffffffu);
  if (index % 32 == 0) scratch[index / 32] = uint2(key, token);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint2 best = scratch[0];
  for (int i = 1; i < THREADS / 32; i++) best = better(best, scratch[i]);
  return best;
}

// The token that wins among the PARTS bids for one draft.
template <typename Pointer>
METAL_FUNC uint winner(Pointer bids, threadgroup uint2* scratch, uint index) {
  uint2 best = uint2(0u);
  for (uint i = index; i < PARTS; i += THREADS) best = better(best, uint2(bids[2 * i], bids[2 * i + 1]));
  return best_bid(best, scratch, index).y;
}
