// A SIMD group scores KEYS keys (y) for one row (x). It decodes them once into registers, then takes the heads
// eight at a time through matrix products. Rows vary fastest, so that those of a step find the keys in the cache.
#include "formats.h"
#include "fragments.h"

constexpr int TILES = KEYS / 8, RUN = (WIDTH + 63) / 64 * 8;  // see fragments.h; channels past WIDTH are zeros
const int down = fragment_row(thread_index_in_simdgroup), across = fragment_column(thread_index_in_simdgroup);
const size_t row = threadgroup_position_in_grid.x;
const int first_column = int(threadgroup_position_in_grid.y * (THREADS / 32) + simdgroup_index_in_threadgroup) * KEYS;

float key[TILES][2 * RUN], total[TILES];
bool seen[TILES], any_seen = false;
UNROLL for (int t = 0; t < TILES; t++) {
  const int column = first_column + 8 * t + down;
  int id = column < count ? column : -1;
#if BLOCK_SIZE
  if (id >= 0) id = blocks[row * (count / BLOCK_SIZE) + column / BLOCK_SIZE] * BLOCK_SIZE + column % BLOCK_SIZE;
#endif
  seen[t] = id >= 0 && id < visible[row];
  any_seen = any_seen || seen[t];
  total[t] = 0.0f;
  UNROLL for (int i = 0; i < 2 * RUN; i++) key[t][i] = 0.0f;
  UNROLL for (int i = 0; i < 2 * RUN; i += 8) {
    const int channel = across * RUN + i;
    if (seen[t] && channel < WIDTH) decode_octet<FORMAT(KEY)>(keys + size_t(id) * KEY_BYTES, channel, key[t] + i);
  }
}

const int heads = simd_any(any_seen) ? HEADS : 0;
for (int first_head = 0; first_head < heads; first_head += 8) {
  // This lane's two heads. One past the last repeats it, with no weight.
  const int head = first_head + across;
  const size_t even = row * HEADS + min(head, HEADS - 1), odd = row * HEADS + min(head + 1, HEADS - 1);
  float2 dots[TILES];
  UNROLL for (int t = 0; t < TILES; t++) dots[t] = float2(0.0f);
  UNROLL for (int i = 0; i < RUN; i += 8) {
    float a[8] = {0.0f}, b[8] = {0.0f};
    if (down * RUN + i < WIDTH) {
      decode_octet<FORMAT(KEY)>(queries + even * KEY_BYTES, down * RUN + i, a);
      decode_octet<FORMAT(KEY)>(queries + odd * KEY_BYTES, down * RUN + i, b);
    }
    UNROLL for (int f = 0; f < 8; f++) {
      UNROLL for (int t = 0; t < TILES; t++) {
        dots[t] = multiply_add(float2(key[t][i + f], key[t][RUN + i + f]), float2(a[f], b[f]), dots[t]);
      }
    }
  }
  const float2 weight = float2(head < HEADS ? weights[even] : 0.0f, head + 1 < HEADS ? weights[odd] : 0.0f);
  UNROLL for (int t = 0; t < TILES; t++) total[t] += dot(weight, max(dots[t], float2(0.0f)));
}

UNROLL for (int t = 0; t < TILES; t++) {
  const int column = first_column + 8 * t + down;
  const float score = row_sum(total[t]);
  if (across == 0 && column < count) scores[row * count + column] = seen[t] ? score : -INFINITY;
}
