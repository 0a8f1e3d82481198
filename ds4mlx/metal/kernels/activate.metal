// Clamped SwiGLU of two products, taken as flat arrays. One thread for each four values (x).
#include "swiglu.h"
#include "vectors.h"

const size_t at = 4 * size_t(thread_position_in_grid.x);
if (at >= size_t(gate_shape[0]) * gate_shape[1]) return;
const float4 gates = load4(gate + at), ups = load4(up + at);
float4 values;
UNROLL for (int i = 0; i < 4; i++) values[i] = clamped_swiglu(gates[i], ups[i]);
store4(hidden + at, values);
