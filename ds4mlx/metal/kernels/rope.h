// RoPE on the last ROTARY of WIDTH channels.
#include "vectors.h"

// Rotates the four channels from `first`: forward if `direction` is 1, back if -1. `cos_sin` is cos, sin, cos, sin...
template <typename Pointer>
METAL_FUNC float4 rope(float4 v, int first, Pointer cos_sin, float direction) {
  UNROLL for (int i = 0; i < 4; i += 2) {
    const int at = first + i - (WIDTH - ROTARY);
    if (at >= 0) {
      const float c = cos_sin[at], s = direction * cos_sin[at + 1], x = v[i], y = v[i + 1];
      v[i] = x * c - y * s;
      v[i + 1] = x * s + y * c;
    }
  }
  return v;
}
