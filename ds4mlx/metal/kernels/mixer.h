// From hc_project's shares to the mixer's logits.
#include "reductions.h"

#define SLICES (DIM / SLICE)

// Sets the first `count` of `z` from one row's `shares`, with a SIMD group for each. The whole threadgroup calls this.
template <typename Shares, typename Scale, typename Base>
METAL_FUNC void mixer_logits(Shares shares, Scale scale, Base base, int count, int index, threadgroup float* z) {
  const int lane = index % 32;
  float squares = 0.0f;
  for (int s = lane; s < SLICES; s += 32) squares += shares[MIXES * SLICES + s];
  const float inverse_rms = precise::rsqrt(simd_sum(squares) / (STREAMS * DIM) + NORM_EPS);
  for (int m = index / 32; m < count; m += THREADS / 32) {
    float sum = 0.0f;
    for (int s = lane; s < SLICES; s += 32) sum += shares[m * SLICES + s];
    sum = simd_sum(sum);
    if (lane == 0) z[m] = fma(sum * inverse_rms, float(scale[min(m / STREAMS, 2)]), float(base[m]));
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
