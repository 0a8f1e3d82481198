// The routed experts' down projections, weighted and added to the shared expert's output.
//
// Threadgroup (scope, tile) makes TILE outputs of the rows whose SCOPE choices it takes: a whole step's, or one row's.
// Its SIMD groups take the choices in turn, and each multiplies the ones that its choice leads.

#include "choices.h"

threadgroup float grouped[SIMDS * ROWS * TILE];
threadgroup float products[SCOPE * TILE];

const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint first_choice = threadgroup_position_in_grid.x * SCOPE, first = threadgroup_position_in_grid.y * TILE;

for (uint c = simd; c < SCOPE; c += SIMDS) {
  const Rows rows = led_by(first_choice + c, slots, lane);
  if (rows.count == 0) continue;
  const int slot = slots[first_choice + c];
  const size_t start = size_t(metal::max(slot, 0)) * A_OUTPUTS + first;
  const uint count = slot < 0 ? 0u : A_OUTPUTS - first;
  threadgroup float* own = ROWS == 1 ? products + c * TILE : grouped + simd * ROWS * TILE;
  multiply<A_FORMAT, A_SCALE_ROWS>(x, rows, A_ARRAYS, start, count, 0, 1, lane, own);
#if ROWS > 1
  simdgroup_barrier(mem_flags::mem_threadgroup);
  UNROLLED for (uint row = 0; row < ROWS; row++) {
    const uint place = rows.index[row] - first_choice;
    if (row < rows.count && lane < TILE) products[place * TILE + lane] = own[row * TILE + lane];
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
#endif
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint c = simd * CHOSEN; c < SCOPE; c += SIMDS * CHOSEN) {
  if (lane < TILE && first + lane < A_OUTPUTS) {
    const uint at = (first_choice + c) / CHOSEN * A_OUTPUTS + first + lane;
    float total = shared[at];
    for (uint k = c; k < c + CHOSEN; k++) {
      total = metal::fma(float(weights[first_choice + k]), products[k * TILE + lane], total);
    }
    y[at] = total;
  }
}
