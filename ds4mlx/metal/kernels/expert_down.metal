// The routed experts' down projections, weighted and added to the shared expert's output.
//
// Threadgroup (row, tile) makes TILE outputs of one row, with a SIMD group for each of the row's CHOSEN experts. Rows
// are the grid's fast axis, so rows that chose one expert read each tile of it at the same time, through the cache.

#include "matvec.h"

threadgroup float products[CHOSEN * TILE];

const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint row = threadgroup_position_in_grid.x, first = threadgroup_position_in_grid.y * TILE;

for (uint k = simd; k < CHOSEN; k += SIMDS) {
  const int slot = slots[row * CHOSEN + k];
  const size_t start = size_t(metal::max(slot, 0)) * A_OUTPUTS + first;
  const uint count = slot < 0 ? 0u : A_OUTPUTS - first;
  multiply<A_FORMAT>(x + (row * CHOSEN + k) * WIDTH, A_ARRAYS, start, count, 0, 1, lane, products + k * TILE);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

if (simd == 0 && lane < TILE && first + lane < A_OUTPUTS) {
  float total = shared[row * A_OUTPUTS + first + lane];
  for (uint k = 0; k < CHOSEN; k++) {
    total = metal::fma(float(weights[row * CHOSEN + k]), products[k * TILE + lane], total);
  }
  y[row * A_OUTPUTS + first + lane] = total;
}
