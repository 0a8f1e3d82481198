// Grouping a step's choices of experts by slot, so that an expert is loaded and decoded once for up to ROWS of them.

#include "matvec.h"

// The choices that `choice` leads: itself and the next ones of its slot, among the SCOPE choices around it. There are
// none if an earlier choice leads it. All lanes of a SIMD group call this together.
template <typename Slots>
METAL_FUNC Rows led_by(uint choice, Slots slots, uint lane) {
  Rows group;
  group.count = 1;
  group.index[0] = choice;
#if defined(SCOPE) && ROWS > 1
  const int slot = slots[choice];
  const uint start = choice / SCOPE * SCOPE, end = start + SCOPE;
  uint earlier = 0;
  for (uint c = start + lane; c < choice; c += 32) earlier += uint(slots[c] == slot);
  UNROLLED for (int row = 1; row < ROWS; row++) {
    uint next = end;
    for (uint c = group.index[row - 1] + 1 + lane; c < end; c += 32) {
      if (slots[c] == slot) next = metal::min(next, c);
    }
    group.index[row] = simd_min(next);
    group.count += uint(group.index[row] < end);
  }
  if (simd_sum(earlier) % ROWS != 0) group.count = 0;
#endif
  return group;
}
