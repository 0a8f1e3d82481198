// One thread for each eight channels (x) of each piece (y) of each row (z). A block's lanes are neighbours, so they
// share its peak by shuffles. Lanes past the last channel carry zeros and store nothing.
#include "packing.h"
#include "rope.h"

constexpr int CODED = ROW_TAIL_OFFSET * 8 / ROW_BITS;
const int first = 8 * thread_position_in_grid.x, lane = thread_index_in_simdgroup;
const size_t row = thread_position_in_grid.z, piece = row * threads_per_grid.y + thread_position_in_grid.y;
const device T* source = x + piece * WIDTH;
device uint8_t* target = packed + piece * ROW_BYTES;

#ifdef NORM_EPS
float squares = 0.0f;  // each SIMD group sums the whole piece, which costs less than a barrier
for (int channel = 4 * lane; channel < WIDTH; channel += 128) {
  const float4 quad = load4(source + channel);
  squares += dot(quad, quad);
}
const float inverse_rms = precise::rsqrt(simd_sum(squares) / WIDTH + NORM_EPS);
#endif

float v[8] = {0.0f};
if (first < WIDTH) {
  UNROLL for (int i = 0; i < 8; i += 4) {
    float4 quad = load4(source + first + i);
#ifdef NORM_EPS
    quad = quad * inverse_rms * load4(norm + first + i);
#endif
    quad = rope(quad, first + i, cos_sin + row * ROTARY, 1.0f);
    UNROLL for (int j = 0; j < 4; j++) v[i + j] = quad[j];
  }
}

#ifdef HADAMARD_SCALE
UNROLL for (int stride = 1; stride < WIDTH; stride *= 2) {
  float other[8];
  UNROLL for (int i = 0; i < 8; i++) other[i] = stride < 8 ? v[(i ^ stride) % 8] : simd_shuffle_xor(v[i], ushort(stride / 8));
  UNROLL for (int i = 0; i < 8; i++) v[i] = ((first + i) & stride) != 0 ? other[i] - v[i] : v[i] + other[i];
}
UNROLL for (int i = 0; i < 8; i++) v[i] *= HADAMARD_SCALE;
#endif

float peak = FLOOR;
UNROLL for (int i = 0; i < 8; i++) peak = max(peak, abs(v[i]));
UNROLL for (int stride = 1; stride < ROW_BLOCK / 8; stride *= 2) peak = max(peak, simd_shuffle_xor(peak, ushort(stride)));

if (first < CODED) {
  const uint code = ROW_E4M3_SCALE ? e4m3_code(precise::divide(peak, TOP)) : exponent_above(peak);
  const float scale = scale_value<ROW_E4M3_SCALE>(code);
  if (first % ROW_BLOCK == 0) target[ROW_SCALE_OFFSET + first / ROW_BLOCK] = uint8_t(code);
  constexpr int PER_WORD = 32 / ROW_BITS;
  UNROLL for (int i = 0; i < 8; i += PER_WORD) {
    uint word = 0;
    UNROLL for (int j = 0; j < PER_WORD; j++) {
      const float scaled = precise::divide(v[i + j], scale);
      word |= (ROW_BITS == 8 ? e4m3_code(scaled) : e2m1_code(scaled)) << (ROW_BITS * j);
    }
    reinterpret_cast<device uint*>(target)[(first + i) / PER_WORD] = word;
  }
} else if (first < WIDTH) {
  device bfloat16_t* tail = reinterpret_cast<device bfloat16_t*>(target + ROW_TAIL_OFFSET);
  UNROLL for (int i = 0; i < 8; i++) tail[first - CODED + i] = static_cast<bfloat16_t>(v[i]);
}
if (first == 0) {
  for (int at = ROW_SCALE_OFFSET + CODED / ROW_BLOCK; at < ROW_BYTES; at++) target[at] = 0;
}
