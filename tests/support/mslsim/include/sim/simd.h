// Barriers and SIMD-group functions. Each parks its fiber until the others arrive.
#pragma once

namespace metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
inline void threadgroup_barrier(mem_flags, SIM_SITE) { sim_barrier(true, site); }
inline void simdgroup_barrier(mem_flags, SIM_SITE) { sim_barrier(false, site); }

template <class T>
struct Wave {
  static_assert(sizeof(T) <= 32);
  const Exchange* w;
  Wave(T x, uint site) : w(sim_exchange(&x, sizeof x, site)) {}
  __attribute__((no_sanitize("thread"))) bool has(uint l) const { return l < 32 && (w->mask >> l & 1); }
  // An inactive lane gives an undefined value: all ones (NaN) here.
  __attribute__((no_sanitize("thread"))) T operator[](uint l) const {
    T r;
    if (has(l))
      __builtin_memcpy(&r, w->values[l], sizeof r);
    else
      __builtin_memset(&r, 0xff, sizeof r);
    return r;
  }
  template <class F>
  __attribute__((no_sanitize("thread"))) T fold(uint end, T r, bool seeded, F f) const {
    for (uint l = 0; l < end; l++)
      if (w->mask >> l & 1) {
        T x = *(const T*)w->values[l];
        r = seeded ? T(f(r, x)) : x;
        seeded = true;
      }
    return r;
  }
};
// MSL has no SIMD-group functions for bool or 64-bit integers.
template <class T>
concept lane_type = !__is_same(T, long) && !__is_same(T, ulong) && !__is_same(T, bool);

#define SIM_FOLD(f, end, seeded, e)                                              \
  template <lane_type T>                                                         \
  T f(T x, SIM_SITE) {                                                           \
    return Wave<T>(x, site).fold(end, T(0), seeded, [](T a, T b) { return e; }); \
  }
SIM_FOLD(simd_sum, 32, false, a + b)
SIM_FOLD(simd_product, 32, false, a* b)
SIM_FOLD(simd_max, 32, false, max(a, b))
SIM_FOLD(simd_min, 32, false, min(a, b))
SIM_FOLD(simd_or, 32, false, a | b)
SIM_FOLD(simd_and, 32, false, a& b)
SIM_FOLD(simd_xor, 32, false, a ^ b)
SIM_FOLD(simd_broadcast_first, 32, false, a)
SIM_FOLD(simd_prefix_inclusive_sum, sim_lane() + 1, true, a + b)
SIM_FOLD(simd_prefix_exclusive_sum, sim_lane(), true, a + b)

#define SIM_MOVE(f, from)          \
  template <lane_type T>           \
  T f(T x, ushort n, SIM_SITE) {   \
    uint me = sim_lane();          \
    return Wave<T>(x, site)[from]; \
  }
SIM_MOVE(simd_shuffle, n)
SIM_MOVE(simd_broadcast, n)
SIM_MOVE(simd_shuffle_xor, me ^ n)
SIM_MOVE(simd_shuffle_down, me + n < 32 ? me + n : me)
SIM_MOVE(simd_shuffle_up, me >= n ? me - n : me)
SIM_MOVE(simd_shuffle_rotate_down, (me + n) % 32)
SIM_MOVE(simd_shuffle_rotate_up, (me - n) % 32)

template <lane_type T>
T simd_shuffle_and_fill_up(T x, T fill, ushort n, SIM_SITE) {
  T a = simd_shuffle_up(x, n, site), b = simd_shuffle_rotate_up(fill, n, site);
  return sim_lane() >= n ? a : b;
}
struct simd_vote {
  using vote_t = ulong;
  vote_t bits;
  explicit operator vote_t() const { return bits; }
};
inline simd_vote simd_ballot(bool p, SIM_SITE) { return {simd_or(uint(p) << sim_lane(), site)}; }
inline bool simd_any(bool p, SIM_SITE) { return simd_or(uint(p), site); }
inline bool simd_all(bool p, SIM_SITE) { return simd_and(uint(p), site); }
inline bool simd_is_first(SIM_SITE) { return simd_broadcast_first(sim_lane(), site) == sim_lane(); }

}  // namespace metal
