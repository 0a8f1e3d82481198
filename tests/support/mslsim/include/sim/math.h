// Math, as plain overloads and not templates, so that max(uint, int) is ambiguous as it is in Metal.
#pragma once

namespace metal {

#define SIM_VECTOR1(f)              \
  template <class T, int N, bool P> \
  vec<T, N> f(vec<T, N, P> a) {     \
    SIM_EACH a.v[i] = f(a.v[i]);    \
    return a;                       \
  }

#define SIM_VECTOR2(f)                               \
  template <class T, int N>                          \
  vec<T, N> f(vec<T, N> a, sim::same<vec<T, N>> b) { \
    SIM_EACH a.v[i] = f(a.v[i], b.v[i]);             \
    return a;                                        \
  }

#define SIM_VECTOR3(f)                                                       \
  template <class T, int N>                                                  \
  vec<T, N> f(vec<T, N> a, sim::same<vec<T, N>> b, sim::same<vec<T, N>> c) { \
    SIM_EACH a.v[i] = f(a.v[i], b.v[i], c.v[i]);                             \
    return a;                                                                \
  }

#define SIM_SCALAR1(f, e)                             \
  inline float f(float a) { return e; }               \
  inline half f(half a) { return half(f(float(a))); } \
  template <sim::bf16 T>                              \
  T f(T a) {                                          \
    return T(f(float(a)));                            \
  }

#define SIM_SCALAR2(f, e)                                               \
  inline float f(float a, float b) { return e; }                        \
  inline half f(half a, half b) { return half(f(float(a), float(b))); } \
  template <sim::bf16 T>                                                \
  T f(T a, T b) {                                                       \
    return T(f(float(a), float(b)));                                    \
  }

#define SIM_SCALAR3(f, e)                                                                 \
  inline float f(float a, float b, float c) { return e; }                                 \
  inline half f(half a, half b, half c) { return half(f(float(a), float(b), float(c))); } \
  template <sim::bf16 T>                                                                  \
  T f(T a, T b, T c) {                                                                    \
    return T(f(float(a), float(b), float(c)));                                            \
  }

#define SIM_MATH1(f, e) SIM_SCALAR1(f, e) SIM_VECTOR1(f)

#define SIM_MATH2(f, e) SIM_SCALAR2(f, e) SIM_VECTOR2(f)

#define SIM_MATH3(f, e) SIM_SCALAR3(f, e) SIM_VECTOR3(f)

#define SIM_LIBM(name) SIM_MATH1(name, __builtin_##name##f(a))

#define SIM_INT(T)                                 \
  inline T min(T a, T b) { return b < a ? b : a; } \
  inline T max(T a, T b) { return a < b ? b : a; } \
  inline T abs(T a) { return a < 0 ? -a : a; }     \
  inline T clamp(T a, T b, T c) { return min(max(a, b), c); }
SIM_INT(char)
SIM_INT(int8_t)
SIM_INT(uchar)
SIM_INT(short)
SIM_INT(ushort)
SIM_INT(int)
SIM_INT(uint)
SIM_INT(long)
SIM_INT(ulong)
SIM_LIBM(exp)
SIM_LIBM(exp2)
SIM_LIBM(log)
SIM_LIBM(log2)
SIM_LIBM(log10)
SIM_LIBM(sqrt)
SIM_LIBM(sin)
SIM_LIBM(cos)
SIM_LIBM(tan)
SIM_LIBM(tanh)
SIM_LIBM(atan)
SIM_LIBM(floor)
SIM_LIBM(ceil)
SIM_LIBM(round)
SIM_LIBM(rint)
SIM_LIBM(trunc)
SIM_LIBM(fabs)
SIM_MATH1(abs, __builtin_fabsf(a))
SIM_MATH1(rsqrt, 1.0f / __builtin_sqrtf(a))
SIM_MATH1(sign, float((a > 0) - (a < 0)))
SIM_MATH2(min, __builtin_fminf(a, b))
SIM_MATH2(max, __builtin_fmaxf(a, b))
SIM_MATH2(fmin, min(a, b))
SIM_MATH2(fmax, max(a, b))
SIM_MATH2(pow, __builtin_powf(a, b))
SIM_MATH2(powr, pow(a, b))
SIM_MATH2(fmod, __builtin_fmodf(a, b))
SIM_MATH2(divide, a / b)
SIM_MATH2(atan2, __builtin_atan2f(a, b))
SIM_MATH2(copysign, __builtin_copysignf(a, b))
SIM_MATH3(fma, __builtin_fmaf(a, b, c))
SIM_MATH3(clamp, min(max(a, b), c))
SIM_MATH3(mix, a + (b - a) * c)
inline float ldexp(float a, int n) { return __builtin_ldexpf(a, n); }
inline float frexp(float a, int& n) { return __builtin_frexpf(a, &n); }
inline bool isnan(float a) { return a != a; }
inline bool isinf(float a) { return __builtin_isinf(a); }
inline bool isfinite(float a) { return __builtin_isfinite(a); }
inline bool signbit(float a) { return __builtin_signbit(a); }

template <sim::scalar T>
T select(T a, T b, bool c) {
  return c ? b : a;
}

template <class T, int N>
vec<T, N> select(vec<T, N> a, sim::same<vec<T, N>> b, sim::same<vec<bool, N>> c) {
  SIM_EACH if (c.v[i]) a.v[i] = b.v[i];
  return a;
}

template <class T, int N>
T dot(vec<T, N> a, sim::same<vec<T, N>> b) {
  T s = T(0);
  SIM_EACH s += a.v[i] * b.v[i];
  return s;
}

template <class T>
T popcount(T a) {
  return T(__builtin_popcountg((__make_unsigned(T))a));
}

template <class T>
T clz(T a) {
  return T(__builtin_clzg((__make_unsigned(T))a, int(8 * sizeof(T))));
}

template <class T>
T ctz(T a) {
  return T(__builtin_ctzg((__make_unsigned(T))a, int(8 * sizeof(T))));
}
inline uint extract_bits(uint a, uint at, uint n) { return uint((ulong(a) >> at) & ((1ul << n) - 1)); }
// fast:: and precise:: are both libm here.
#define SIM_USING                                                                                            \
  using metal::exp, metal::exp2, metal::log, metal::log2, metal::sqrt, metal::rsqrt, metal::sin, metal::cos, \
      metal::tanh, metal::pow, metal::powr, metal::divide, metal::min, metal::max, metal::fmin, metal::fmax, \
      metal::abs, metal::fabs, metal::clamp, metal::fma;
namespace fast {
SIM_USING
}
namespace precise {
SIM_USING
}

}  // namespace metal
