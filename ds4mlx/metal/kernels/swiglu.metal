// An expert's hidden layer: clamped SwiGLU of the gate x a^T and of x b^T.
//
// Threadgroup (choice, tile) makes TILE outputs, and its SIMDS SIMD groups share the columns. The shared expert is
// the one choice of all ROWS rows. With routed experts ROWS is 1, and a choice is one of a row's CHOSEN slots. Choices
// are the grid's fast axis, so rows that chose one expert read each tile of it at the same time, through the cache.

#include "matvec.h"

threadgroup float gates[SIMDS * ROWS * TILE];
threadgroup float ups[SIMDS * ROWS * TILE];

const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint choice = threadgroup_position_in_grid.x, first = threadgroup_position_in_grid.y * TILE;
#ifdef CHOSEN
const int slot = slots[choice];
const device X* input = x + choice / CHOSEN * WIDTH;
#else
const int slot = 0;
const device X* input = x;
#endif
const size_t start = size_t(metal::max(slot, 0)) * A_OUTPUTS + first;
const uint count = slot < 0 ? 0u : A_OUTPUTS - first;

multiply<A_FORMAT>(input, A_ARRAYS, start, count, simd, SIMDS, lane, gates + simd * ROWS * TILE);
multiply<B_FORMAT>(input, B_ARRAYS, start, count, simd, SIMDS, lane, ups + simd * ROWS * TILE);
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint i = 32 * simd + lane; i < ROWS * TILE; i += 32 * SIMDS) {
  const uint row = i / TILE, output = first + i % TILE;
  const float gate = metal::min(whole(gates, i), LIMIT), up = metal::clamp(whole(ups, i), -LIMIT, LIMIT);
  const float hidden = gate / (1.0f + metal::precise::exp(-gate)) * up;
  if (output < A_OUTPUTS) y[(choice + row) * A_OUTPUTS + output] = X(hidden);
}
