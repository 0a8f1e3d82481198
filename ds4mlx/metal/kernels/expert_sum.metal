// The shared expert's output plus the weighted outputs of a row's CHOSEN experts, in order.
// One thread for each four channels (x) of each row (y).
#include "vectors.h"

const uint channel = 4 * thread_position_in_grid.x;
const size_t row = thread_position_in_grid.y;
if (channel >= DIM) return;
float4 total = load4(shared + row * DIM + channel);
UNROLL for (int k = 0; k < CHOSEN; k++) {
  total = fma(float4(weights[row * CHOSEN + k]), load4(outputs + (row * CHOSEN + k) * DIM + channel), total);
}
store4(y + row * DIM + channel, total);
