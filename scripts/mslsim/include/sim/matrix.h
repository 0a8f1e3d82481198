// 8 x 8 matrices, two elements a lane, in the layout that MLX's own kernels assume.
#pragma once

namespace metal {

template <class T, int R = 8, int C = 8>
struct simdgroup_matrix {
  static_assert(R == 8 && C == 8);
  vec<T, 2> e;
  simdgroup_matrix() = default;
  explicit simdgroup_matrix(T d) : e(row() == col() ? d : T(0), row() == col() + 1 ? d : T(0)) {}
  vec<T, 2>& thread_elements() { return e; }
  static uint row() {
    uint l = sim_lane();
    return (l / 4 & 4) + l / 2 % 4;
  }
  static uint col() {
    uint l = sim_lane();
    return (l / 4 & 2) * 2 + l % 2 * 2;
  }
  static uint lane_of(uint r, uint c) { return (r & 4) * 4 + (c & 4) * 2 + (r & 3) * 2 + (c & 2) / 2; }
};
using simdgroup_float8x8 = simdgroup_matrix<float>;
using simdgroup_half8x8 = simdgroup_matrix<half>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat>;

template <class T, int R, int C, class U>
simdgroup_matrix<T> make_filled_simdgroup_matrix(U x) {
  simdgroup_matrix<T> m;
  m.e = vec<T, 2>(x);
  return m;
}

#define SIM_AT(i) (t ? (o.y + m.col() + i) * ld + o.x + m.row() : (o.y + m.row()) * ld + o.x + m.col() + i)

#define SIM_MATRIX_IO(AS)                                                                                  \
  template <class T>                                                                                       \
  void simdgroup_load(simdgroup_matrix<T>& m, const AS T* p, ulong ld = 8, ulong2 o = 0, bool t = false) { \
    m.e = vec<T, 2>(p[SIM_AT(0)], p[SIM_AT(1)]);                                                           \
  }                                                                                                        \
  template <class T>                                                                                       \
  void simdgroup_store(simdgroup_matrix<T> m, AS T* p, ulong ld = 8, ulong2 o = 0, bool t = false) {       \
    p[SIM_AT(0)] = m.e.x;                                                                                  \
    p[SIM_AT(1)] = m.e.y;                                                                                  \
  }
SIM_MATRIX_IO(device)
SIM_MATRIX_IO(threadgroup)

    template <class D, class A, class B, class C>
    void simdgroup_multiply_accumulate(simdgroup_matrix<D>& d, simdgroup_matrix<A> a, simdgroup_matrix<B> b,
                                       simdgroup_matrix<C> c, SIM_SITE) {
  Wave<float4> w(float4(a.e.x, a.e.y, b.e.x, b.e.y), site);
  float2 s(c.e);
  for (uint k = 0; k < 8; k++) s += w[a.lane_of(a.row(), k)][k % 2] * w[a.lane_of(k, a.col())].zw;
  d.e = vec<D, 2>(s);
}

template <class D, class A, class B>
void simdgroup_multiply(simdgroup_matrix<D>& d, simdgroup_matrix<A> a, simdgroup_matrix<B> b, SIM_SITE) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<D, 8, 8>(0), site);
}

}  // namespace metal
