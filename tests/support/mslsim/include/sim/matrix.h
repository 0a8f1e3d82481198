// 8 x 8 matrices, of which each lane holds a Fragment.
#pragma once

namespace metal {

template <class T, int R = 8, int C = 8>
struct simdgroup_matrix {
  static_assert(R == 8 && C == 8);
  vec<T, 2> e;
  simdgroup_matrix() = default;
  explicit simdgroup_matrix(T d) : e(row() == col() ? d : T(0), row() == col() + 1 ? d : T(0)) {}
  vec<T, 2>& thread_elements() { return e; }
  static uint row() { return Fragment::row(sim_lane()); }
  static uint col() { return Fragment::column(sim_lane()); }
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
SIM_MATRIX_IO(device);
SIM_MATRIX_IO(threadgroup);

template <class D, class A, class B, class C>
void simdgroup_multiply_accumulate(simdgroup_matrix<D>& d, simdgroup_matrix<A> a, simdgroup_matrix<B> b,
                                   simdgroup_matrix<C> c, SIM_SITE) {
  const Fragment sum =
      sim_multiply({float(a.e.x), float(a.e.y)}, {float(b.e.x), float(b.e.y)}, {float(c.e.x), float(c.e.y)}, site);
  d.e = vec<D, 2>(sum.left, sum.right);
}

template <class D, class A, class B>
void simdgroup_multiply(simdgroup_matrix<D>& d, simdgroup_matrix<A> a, simdgroup_matrix<B> b, SIM_SITE) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<D, 8, 8>(0), site);
}

}  // namespace metal
