// A threadgroup takes eight heads (x) of one row (z) over one split (y): up to SPLIT entries of one of its two lists.
// It leaves a softmax that attend_merge finishes: the peak logit, the total of the shares and their weighted sum.
// If WHOLE, it takes both lists instead, and finishes the softmax itself.
//
// Each SIMD group owns a slice of the channels. It decodes that slice of 16 packed rows straight into registers, and
// uses it there twice: as keys, and, once the groups have added up their parts of the logits, as values.
#include "formats.h"
#include "fragments.h"
#include "rope.h"

constexpr int GROUPS = THREADS / 32, RUN = WIDTH / GROUPS / 8, TILES = 2;  // see fragments.h for runs
const int down = fragment_row(thread_index_in_simdgroup), across = fragment_column(thread_index_in_simdgroup);
const int group = simdgroup_index_in_threadgroup, slice = group * 8 * RUN;
const int first_head = threadgroup_position_in_grid.x * 8, split = threadgroup_position_in_grid.y;
const size_t row = threadgroup_position_in_grid.z;
const device T* heads = q + row * HEADS * WIDTH;
// [group][head][key], twice over, so that one barrier for each round is enough.
threadgroup float parts[2][GROUPS][8][8 * TILES];

// Entries are numbered through both lists, with the first padded to whole splits.
const int first_selected = (window_indices_shape[1] + SPLIT - 1) / SPLIT * SPLIT;
#if SELECTS
const int entries = first_selected + topk_indices_shape[1];
#else
const int entries = window_indices_shape[1];
#endif
const int end = WHOLE ? entries : min(entries, (split + 1) * SPLIT);

// Heads past the last repeat it, and are not stored.
float query[2][RUN];
UNROLL for (int h = 0; h < 2; h++) {
  UNROLL for (int i = 0; i < RUN; i += 4) {
    const int channel = slice + down * RUN + i, head = min(first_head + across + h, HEADS - 1);
    const float4 v = rope(load4(heads + head * WIDTH + channel), channel, cos_sin + row * ROTARY, 1.0f);
    UNROLL for (int j = 0; j < 4; j++) query[h][i + j] = v[j];
  }
}

// From here on a lane's row in the softmax, and in the sums, is head `down`.
const int own_head = min(first_head + down, HEADS - 1);
float factor = precise::rsqrt(float(WIDTH));
#ifdef QUERY_EPS
float squares = 0.0f;
for (int channel = 2 * across; channel < WIDTH; channel += 16) {
  const float4 v = load4(heads + own_head * WIDTH + channel);
  squares += dot(v, v);
}
factor *= precise::rsqrt(row_sum(squares) / WIDTH + QUERY_EPS);
#endif

#if WHOLE
float peak = sink[own_head], total = 0.25f;  // the sink's share, over the head's four lanes
#else
float peak = -FLT_MAX, total = 0.0f;
#endif
float2 sum[RUN];
UNROLL for (int f = 0; f < RUN; f++) sum[f] = float2(0.0f);
int side = 0;

for (int first = split * SPLIT; first < end; first += 8 * TILES) {
  const bool in_window = first < first_selected;
  int ids[TILES], highest = -1;
  UNROLL for (int t = 0; t < TILES; t++) {
    const int entry = first + 8 * t + down;
    ids[t] = entry < window_indices_shape[1] ? window_indices[row * window_indices_shape[1] + entry] : -1;
#if SELECTS
    if (entry < entries && !in_window) ids[t] = topk_indices[row * topk_indices_shape[1] + (entry - first_selected)];
#endif
    highest = max(highest, ids[t]);
  }
  if (!simd_any(highest >= 0)) continue;  // every SIMD group has the same ids, so all skip the barrier together

  float key[TILES][2 * RUN];
  UNROLL for (int t = 0; t < TILES; t++) {
    UNROLL for (int i = 0; i < 2 * RUN; i++) key[t][i] = 0.0f;
    UNROLL for (int i = 0; i < 2 * RUN; i += 8) {
      const int channel = slice + across * RUN + i;
      const size_t id = max(ids[t], 0);
      if (ids[t] >= 0 && in_window) decode_octet<FORMAT(WINDOW)>(window + id * WINDOW_BYTES, channel, key[t] + i);
#if SELECTS
      if (ids[t] >= 0 && !in_window) decode_octet<FORMAT(TABLE)>(table + id * TABLE_BYTES, channel, key[t] + i);
#endif
    }
  }
  UNROLL for (int t = 0; t < TILES; t++) {
    float2 dots = float2(0.0f);
    UNROLL for (int f = 0; f < RUN; f++) {
      dots = multiply_add(float2(key[t][f], key[t][RUN + f]), float2(query[0][f], query[1][f]), dots);
    }
    UNROLL for (int h = 0; h < 2; h++) parts[side][group][across + h][8 * t + down] = ids[t] >= 0 ? dots[h] : -INFINITY;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float2 logits[TILES];
  float next_peak = peak;
  UNROLL for (int t = 0; t < TILES; t++) {
    logits[t] = float2(0.0f);
    UNROLL for (int g = 0; g < GROUPS; g++) {
      logits[t] += float2(parts[side][g][down][8 * t + across], parts[side][g][down][8 * t + across + 1]);
    }
    logits[t] *= factor;
    next_peak = max(next_peak, max(logits[t].x, logits[t].y));
  }
  side = 1 - side;
  next_peak = row_max(next_peak);
  const float decay = fast::exp(peak - next_peak);
  peak = next_peak;
  total *= decay;
  UNROLL for (int f = 0; f < RUN; f++) sum[f] *= decay;
  UNROLL for (int t = 0; t < TILES; t++) {
    const float2 shares = float2(fast::exp(logits[t].x - peak), fast::exp(logits[t].y - peak));
    total += shares.x + shares.y;
    UNROLL for (int f = 0; f < RUN; f++) sum[f] = multiply_add(shares, float2(key[t][f], key[t][RUN + f]), sum[f]);
  }
}

total = row_sum(total);
if (first_head + down >= HEADS) return;
const size_t at = (row * HEADS + own_head) * threadgroups_per_grid.y + split;
#if !WHOLE
if (group == 0 && across == 0) {
  softmaxes[2 * at] = peak;
  softmaxes[2 * at + 1] = total;
}
#endif
UNROLL for (int run = 0; run < 2; run++) {
  UNROLL for (int f = 0; f < RUN; f += 4) {
    const int channel = slice + (across + run) * RUN + f;
    const float4 v = float4(sum[f][run], sum[f + 1][run], sum[f + 2][run], sum[f + 3][run]);
#if WHOLE
    store4(out + at * WIDTH + channel, rope(v / total, channel, cos_sin + row * ROTARY, -1.0f));
#else
    *reinterpret_cast<device float4*>(sums + at * WIDTH + channel) = v;
#endif
  }
}
