// One threadgroup for each group, with threads across its channels: each runs its own softmax over the members.
#include "reductions.h"
#include "vectors.h"

constexpr int PER_THREAD = (WIDTH / 4 + THREADS - 1) / THREADS;
const int index = thread_index_in_threadgroup;
const size_t row = threadgroup_position_in_grid.x;
threadgroup float scratch[THREADS / 32];

float4 latent[PER_THREAD];
float squares = 0.0f;
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  const int channel = 4 * (i * THREADS + index);
  if (channel >= WIDTH) continue;
  float4 peak = float4(-FLT_MAX), total = float4(0.0f), sum = float4(0.0f);
  for (int m = 0; m < MEMBERS; m++) {
    const int member = members[row * MEMBERS + m];
    if (member < 0) continue;
    const int column = STRIDE > WIDTH && m >= MEMBERS / 2 ? WIDTH + channel : channel;
    float4 gate = load4(gates + size_t(member) * STRIDE + column);
#if PERIOD
    gate += load4(ape + m % PERIOD * STRIDE + column);
#endif
    const float4 next_peak = max(peak, gate);
    const float4 decay = precise::exp(peak - next_peak), share = precise::exp(gate - next_peak);
    total = fma(total, decay, share);
    sum = fma(share, load4(values + size_t(member) * STRIDE + column), sum * decay);
    peak = next_peak;
  }
  latent[i] = sum / total;
  squares += dot(latent[i], latent[i]);
}

const float inverse_rms = precise::rsqrt(group_sum(squares, scratch, index) / WIDTH + NORM_EPS);
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  const int channel = 4 * (i * THREADS + index);
  if (channel < WIDTH) store4(pooled + row * WIDTH + channel, latent[i] * inverse_rms * load4(norm + channel));
}
