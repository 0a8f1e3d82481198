// An expert's hidden layer: clamped SwiGLU of the gate x a^T and of x b^T.
//
// Threadgroup (choice, tile) makes TILE outputs, and its SIMDS SIMD groups share the columns. The shared expert is
// the one choice of all ROWS rows. With routed experts, a choice is one of a row's CHOSEN slots, and its threadgroup
// does the choices that it leads. Choices are the grid's fast axis, so that groups of one expert meet in the cache.

#include "choices.h"
#include "swiglu.h"

threadgroup float gates[SIMDS * ROWS * TILE];
threadgroup float ups[SIMDS * ROWS * TILE];

const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint first = threadgroup_position_in_grid.y * TILE;
#ifdef CHOSEN
const int slot = slots[threadgroup_position_in_grid.x];
const Rows results = led_by(threadgroup_position_in_grid.x, slots, lane);
if (results.count == 0) return;
Rows rows = results;
UNROLLED for (int row = 0; row < ROWS; row++) rows.index[row] /= CHOSEN;
#else
const int slot = 0;
const Rows results = all_rows(), rows = results;
#endif
const size_t start = size_t(metal::max(slot, 0)) * A_OUTPUTS + first;
const uint count = slot < 0 ? 0u : A_OUTPUTS - first;

multiply<A_FORMAT, A_SCALE_ROWS>(x, rows, A_ARRAYS, start, count, simd, SIMDS, lane, gates + simd * ROWS * TILE);
multiply<B_FORMAT, B_SCALE_ROWS>(x, rows, B_ARRAYS, start, count, simd, SIMDS, lane, ups + simd * ROWS * TILE);
threadgroup_barrier(mem_flags::mem_threadgroup);

UNROLLED for (uint row = 0; row < ROWS; row++) {
  if (row % SIMDS == simd && row < rows.count && lane < TILE && first + lane < A_OUTPUTS) {
    const uint i = row * TILE + lane;
    y[results.index[row] * A_OUTPUTS + first + lane] = X(clamped_swiglu(whole(gates, i), whole(ups, i)));
  }
}
