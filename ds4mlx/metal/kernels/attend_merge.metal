// One thread for each four channels (x) of each head (y) of each row (z): merges the splits with the sink, by
// log-sum-exp, and rotates back. Splits are added in order and an empty one adds zero, so padding changes no bit.
#include "rope.h"

const int channel = 4 * thread_position_in_grid.x, head = thread_position_in_grid.y, splits = sums_shape[2];
const size_t row = thread_position_in_grid.z, first = (row * HEADS + head) * splits;
if (channel >= WIDTH) return;

float peak = sink[head];
for (int s = 0; s < splits; s++) peak = max(peak, softmaxes[2 * (first + s)]);

float total = fast::exp(sink[head] - peak);
float4 sum = float4(0.0f);
for (int s = 0; s < splits; s++) {
  const float weight = fast::exp(softmaxes[2 * (first + s)] - peak);
  total = fma(weight, softmaxes[2 * (first + s) + 1], total);
  sum = fma(float4(weight), load4(sums + (first + s) * WIDTH + channel), sum);
}
store4(out + (row * HEADS + head) * WIDTH + channel, rope(sum / total, channel, cos_sin + row * ROTARY, -1.0f));
