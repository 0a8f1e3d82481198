// Prefill's attention on the tensor units. A threadgroup takes 16 heads (x) of one row (y), over both of its lists.
//
// Each SIMD group owns SLICE channels. It decodes that slice of 32 packed rows into registers, where they are exact in
// bfloat16, and uses it twice: as keys, and, once the groups have added up their parts of the logits, as values.
#include "formats.h"
#include "rope.h"
#include "tensor_units.h"

constexpr int GROUPS = WIDTH / SLICE, RUN = SLICE / 4;
const int lane = thread_index_in_simdgroup, group = simdgroup_index_in_threadgroup;
const int down = fragment_row(lane), quarter = fragment_quarter(lane), run = group * SLICE + quarter * RUN;
const int first_head = threadgroup_position_in_grid.x * 16;
const size_t row = threadgroup_position_in_grid.y;
threadgroup float4 parts[GROUPS][4][32];  // [group][quad of a lane's 16 logits][lane]

// A rotated query is not exact in bfloat16, so the groups that have rotary channels also multiply what rounding lost.
const bool rotates = (group + 1) * SLICE > WIDTH - ROTARY;
bfloat query[2 * RUN], remainder[2 * RUN];
float factor[2], peak[2], total[2];
UNROLL for (int h = 0; h < 2; h++) {
  const int head = min(first_head + down + 8 * h, HEADS - 1);  // heads past the last repeat it, and are not stored
  const device T* own = q + (row * HEADS + head) * WIDTH;
  UNROLL for (int i = 0; i < RUN; i += 4) {
    const float4 v = rope(load4(own + run + i), run + i, cos_sin + row * ROTARY, 1.0f);
    UNROLL for (int j = 0; j < 4; j++) {
      query[2 * i + 4 * h + j] = bfloat(v[j]);
      remainder[2 * i + 4 * h + j] = bfloat(v[j] - float(bfloat(v[j])));
    }
  }
  factor[h] = precise::rsqrt(float(WIDTH));
#ifdef QUERY_EPS
  float squares = 0.0f;
  for (int channel = 4 * quarter; channel < WIDTH; channel += 16) {
    const float4 v = load4(own + channel);
    squares += dot(v, v);
  }
  factor[h] *= precise::rsqrt(row_sum(squares) / WIDTH + QUERY_EPS);
#endif
  peak[h] = sink[head];
  total[h] = 0.25f;  // the sink's share, over the head's four lanes
}
float sums[2 * RUN];
UNROLL for (int i = 0; i < 2 * RUN; i++) sums[i] = 0.0f;

// Entries are numbered through both lists, with the first padded to whole rounds.
const int first_selected = (window_indices_shape[1] + 31) / 32 * 32;
#if SELECTS
const int entries = first_selected + topk_indices_shape[1];
#else
const int entries = first_selected;
#endif

for (int first = 0; first < entries; first += 32) {
  const bool in_window = first < first_selected;
  int ids[4];
  uint listed = 0;  // a bit for each of the round's entries
  UNROLL for (int k = 0; k < 4; k++) {
    const int entry = first + 8 * k + down;
    ids[k] = entry < window_indices_shape[1] ? window_indices[row * window_indices_shape[1] + entry] : -1;
#if SELECTS
    if (entry < entries && !in_window) ids[k] = topk_indices[row * topk_indices_shape[1] + (entry - first_selected)];
#endif
    listed |= uint(ids[k] >= 0) << (8 * k + down);
  }
  listed = simd_or(listed);
  if (listed == 0) continue;  // every SIMD group has the same ids, so all skip the barriers together

  bfloat keys[2][2 * RUN];
  UNROLL for (int k = 0; k < 4; k++) {
    const size_t id = max(ids[k], 0);
    UNROLL for (int i = 0; i < RUN; i += 8) {
      float values[8] = {0.0f};
      if (ids[k] >= 0 && in_window) decode_octet<FORMAT(WINDOW)>(window + id * WINDOW_BYTES, run + i, values);
#if SELECTS
      if (ids[k] >= 0 && !in_window) decode_octet<FORMAT(TABLE)>(table + id * TABLE_BYTES, run + i, values);
#endif
      place_octet(values, k % 2, keys[k / 2] + 2 * i);
    }
  }

  // Logit i of a lane is that of head i / 4 % 2, and of the round's entry i / 8 * 16 + 4 * quarter + i % 4.
  float logits[16] = {0.0f};
  UNROLL for (int f = 0; f < 2 * RUN; f += 8) {
    tensor_multiply_add<true>(query + f, keys[0] + f, keys[1] + f, logits);
    if (rotates) tensor_multiply_add<true>(remainder + f, keys[0] + f, keys[1] + f, logits);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the last round's parts have been read
  UNROLL for (int i = 0; i < 16; i += 4) {
    parts[group][i / 4][lane] = float4(logits[i], logits[i + 1], logits[i + 2], logits[i + 3]);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float next_peak[2] = {peak[0], peak[1]};
  UNROLL for (int i = 0; i < 16; i += 4) {
    float4 dots = float4(0.0f);
    UNROLL for (int g = 0; g < GROUPS; g++) dots += float4(parts[g][i / 4][lane]);
    UNROLL for (int j = 0; j < 4; j++) {
      const bool counts = (listed >> (i / 8 * 16 + 4 * quarter + j) & 1) != 0;
      logits[i + j] = counts ? dots[j] * factor[i / 4 % 2] : -INFINITY;
      next_peak[i / 4 % 2] = max(next_peak[i / 4 % 2], logits[i + j]);
    }
  }
  float decay[2];
  UNROLL for (int h = 0; h < 2; h++) {
    next_peak[h] = row_max(next_peak[h]);
    decay[h] = fast::exp(peak[h] - next_peak[h]);
    peak[h] = next_peak[h];
    total[h] *= decay[h];
  }
  bfloat shares[16];
  UNROLL for (int i = 0; i < 16; i++) {
    shares[i] = bfloat(fast::exp(logits[i] - peak[i / 4 % 2]));
    total[i / 4 % 2] += float(shares[i]);
  }
  UNROLL for (int i = 0; i < 2 * RUN; i++) sums[i] *= decay[i / 4 % 2];
  UNROLL for (int f = 0; f < 2 * RUN; f += 16) {
    UNROLL for (int k = 0; k < 2; k++) tensor_multiply_add<false>(shares + 8 * k, keys[k] + f, keys[k] + f + 8, sums + f);
  }
}

UNROLL for (int h = 0; h < 2; h++) {
  const int head = first_head + down + 8 * h;
  const float whole = row_sum(total[h]);
  UNROLL for (int i = 0; i < RUN; i += 4) {
    const int at = 2 * i + 4 * h;
    const float4 v = float4(sums[at], sums[at + 1], sums[at + 2], sums[at + 3]) / whole;
    if (head < HEADS) store4(out + (row * HEADS + head) * WIDTH + run + i, rope(v, run + i, cos_sin + row * ROTARY, -1.0f));
  }
}
