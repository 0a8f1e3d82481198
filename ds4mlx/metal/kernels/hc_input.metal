// A sublayer's normed input. A threadgroup takes one row (x), and each thread a few runs of four channels.
//
// With READ_GIVEN it needs nothing of the mixer, and it applies the pending write itself. Otherwise it sums the
// streams with coefficients that it makes from hc_project's shares.
#include "hyper.h"
#include "mixer.h"

constexpr int PER_THREAD = (DIM / 4 + THREADS - 1) / THREADS;
const int index = thread_index_in_threadgroup;
const size_t row = threadgroup_position_in_grid.x;
threadgroup float scratch[THREADS / 32];

float coefficients[STREAMS];
#if READ_GIVEN
UNROLL for (int i = 0; i < STREAMS; i++) coefficients[i] = pre[row * STREAMS + i];
#else
threadgroup float z[STREAMS];
mixer_logits(shares + row * (MIXES + 1) * SLICES, scale, base, STREAMS, index, z);
UNROLL for (int i = 0; i < STREAMS; i++) coefficients[i] = logistic(z[i]) + EPS;
#endif

float4 sums[PER_THREAD];
float squares = 0.0f;
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  const int channel = 4 * (i * THREADS + index);
  const size_t at = row * STREAMS * DIM + channel;
  sums[i] = float4(0.0f);
  if (channel < DIM) {
    float4 values[STREAMS];
#if WRITES
    UNROLL for (int j = 0; j < STREAMS; j++) {
      values[j] =
          write_stream(j, streams + at, y + row * DIM + channel, post + row * STREAMS, comb + row * STREAMS * STREAMS);
    }
    UNROLL for (int j = 0; j < STREAMS; j++) store4(written + at + j * DIM, values[j]);
#else
    load_streams(streams + at, values);
#endif
    sums[i] = read_streams(values, coefficients);
  }
  squares += dot(sums[i], sums[i]);
}

const float inverse_rms = precise::rsqrt(group_sum(squares, scratch, index) / DIM + NORM_EPS);
UNROLL for (int i = 0; i < PER_THREAD; i++) {
  const int channel = 4 * (i * THREADS + index);
  if (channel < DIM) store4(x + row * DIM + channel, sums[i] * inverse_rms * load4(norm + channel));
}
