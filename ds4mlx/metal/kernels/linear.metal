// y = x a^T, and for a pair also z = x b^T.
//
// Threadgroup (tile, group) makes TILE outputs of every row; b's tiles follow a's. Its SIMDS SIMD groups share the
// columns. Where `a` is a stack, each of its matrices has its own piece of x and of y.

#include "matvec.h"

threadgroup float parts[SIMDS * ROWS * TILE];

const uint simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
const uint group = threadgroup_position_in_grid.y;
constexpr uint a_end = (A_OUTPUTS + TILE - 1) / TILE * TILE;
uint first = threadgroup_position_in_grid.x * TILE, outputs = A_OUTPUTS, stride = Y_STRIDE;
device Y* out = y;
const Rows rows = all_rows();

if (first < a_end) {
  multiply<A_FORMAT, A_SCALE_ROWS>(x + group * WIDTH, rows, A_ARRAYS, size_t(group) * A_OUTPUTS + first,
                                   outputs - first, simd, SIMDS, lane, parts + simd * ROWS * TILE);
} else {
#ifdef B_OUTPUTS
  first -= a_end;
  outputs = B_OUTPUTS;
  stride = Z_STRIDE;
  out = z;
  multiply<B_FORMAT, B_SCALE_ROWS>(x, rows, B_ARRAYS, first, outputs - first, simd, SIMDS, lane,
                                   parts + simd * ROWS * TILE);
#endif
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint i = 32 * simd + lane; i < ROWS * TILE; i += 32 * SIMDS) {
  const uint row = i / TILE, output = first + i % TILE;
  if (output < outputs) out[row * stride + group * outputs + output] = Y(whole(parts, i));
}
