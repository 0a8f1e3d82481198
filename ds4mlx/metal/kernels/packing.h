// The encoders. Each saturates, and rounds ties to the even code. TOP is the largest value that a code can hold.
#include "formats.h"

METAL_FUNC uint e4m3_code(float x) {
  const float size = min(abs(x), 448.0f);
  const uint bits = as_type<uint>(size);
  const uint normal = ((bits + 0x7ffffu + ((bits >> 20) & 1u)) >> 20) - (120u << 3);  // the bias goes from 127 to 7
  return (size < 0.015625f ? uint(rint(size * 512.0f)) : normal) | ((as_type<uint>(x) >> 24) & 0x80u);
}

// E2M1 steps by 0.5 up to 2, by 1 up to 4, then by 2.
METAL_FUNC uint e2m1_code(float x) {
  const float size = min(abs(x), 6.0f);
  const float code = size < 2.0f ? rint(size * 2.0f) : size < 4.0f ? rint(size) + 2.0f : rint(size * 0.5f) + 4.0f;
  return uint(code) | (x < 0.0f ? 8u : 0u);
}

// The E8M0 code of the smallest power of two that is at least peak / TOP. A log2 would not be exact.
METAL_FUNC uint exponent_above(float peak) {
  return (as_type<uint>(peak) + 0x3f800000u - as_type<uint>(TOP) + 0x7fffffu) >> 23;
}
