// Reading packed rows, laid out as quant/rows.py's RowFormat says.
//
// A code moved to the matching bits of a half reads as a fixed fraction of its value, subnormals included. That takes
// a few integer operations for two codes at once, and the fraction is folded into the scale.
#include "vectors.h"

// 2^-8 of the E4M3 codes in bytes 0 and 2.
METAL_FUNC float2 e4m3_pair(uint word) {
  return float2(as_type<half2>(((word & 0x007f007fu) << 7) | ((word & 0x00800080u) << 8)));
}

// 2^-14 of the E2M1 codes in nibbles 0 and 4.
METAL_FUNC float2 e2m1_pair(uint word) {
  return float2(as_type<half2>(((word & 0x00070007u) << 9) | ((word & 0x00080008u) << 12)));
}

template <bool e4m3>
METAL_FUNC float scale_value(uint code) {
  return e4m3 ? e4m3_pair(code).x * 256.0f : as_type<float>(code << 23);
}

// Decodes the eight channels from `first`, a multiple of 8. The template arguments are a format's constants.
template <int bits, int block, bool e4m3_scale, int tail_offset, int scale_offset>
METAL_FUNC void decode_octet(const device uint8_t* row, int first, thread float* values) {
  constexpr int coded = tail_offset * 8 / bits;
  if (tail_offset < scale_offset && first >= coded) {
    const device uint* words = reinterpret_cast<const device uint*>(row + tail_offset + 2 * (first - coded));
    UNROLL for (int i = 0; i < 4; i++) {
      const uint word = words[i];
      values[2 * i] = as_type<float>(word << 16);
      values[2 * i + 1] = as_type<float>(word & 0xffff0000u);
    }
    return;
  }
  const float scale = scale_value<e4m3_scale>(row[scale_offset + uint(first) / block]) * (bits == 8 ? 256.0f : 16384.0f);
  const device uint* words = reinterpret_cast<const device uint*>(row) + uint(first) / (32 / bits);
  const uint low = words[0], high = bits == 8 ? words[1] : low;
  UNROLL for (int i = 0; i < 4; i++) {
    const int at = bits == 8 ? i / 2 * 4 + i % 2 : i;
    const float2 pair = bits == 8 ? e4m3_pair((i < 2 ? low : high) >> (i % 2 * 8)) : e2m1_pair(low >> (4 * i));
    values[at] = pair.x * scale;
    values[at + 16 / bits] = pair.y * scale;
  }
}

// The template arguments of the format whose constants begin with `name`.
#define FORMAT(name) name##_BITS, name##_BLOCK, name##_E4M3_SCALE, name##_TAIL_OFFSET, name##_SCALE_OFFSET
