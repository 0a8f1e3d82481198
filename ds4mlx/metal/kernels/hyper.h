// Reading and writing four channels of one row's STREAMS streams. `streams` and `y` point at those channels.
//
// Every fma is explicit. A step of one row is compiled separately, as its few coefficients are in constant memory, and
// the compiler must not fuse it in another way.
#include "vectors.h"

METAL_FUNC void load_streams(const device T* streams, thread float4* values) {
  UNROLL for (int i = 0; i < STREAMS; i++) values[i] = load4(streams + i * DIM);
}

template <typename Pointer>
METAL_FUNC float4 read_streams(const thread float4* values, Pointer pre) {
  float4 total = float4(0.0f);
  UNROLL for (int i = 0; i < STREAMS; i++) total = fma(float4(pre[i]), values[i], total);
  return rounded_to<T>(total);
}

// What stream j becomes.
template <typename Output, typename Post, typename Comb>
METAL_FUNC float4 write_stream(int j, const device T* streams, const device Output* y, Post post, Comb comb) {
  float4 total = post[j] * rounded_to<T>(load4(y));
  UNROLL for (int i = 0; i < STREAMS; i++) {
    total = fma(float4(comb[i * STREAMS + j]), load4(streams + i * DIM), total);
  }
  return rounded_to<T>(total);
}
