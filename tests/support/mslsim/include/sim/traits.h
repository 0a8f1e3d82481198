// Arrays, type traits and numeric limits.
#pragma once

namespace metal {

template <class T, size_t N>
struct array {
  T v[N];
  template <class S>
  constexpr auto& operator[](this S&& self, size_t i) {
    return self.v[i];
  }
};

template <class A, class B>
constexpr bool is_same_v = __is_same(A, B);

template <class A, class B>
struct is_same {
  static constexpr bool value = __is_same(A, B);
};

template <class T>
constexpr bool is_integral_v = __is_integral(T);

template <class T>
constexpr bool is_floating_point_v = __is_floating_point(T);

template <bool C, class T = void>
struct enable_if {};

template <class T>
struct enable_if<true, T> {
  using type = T;
};

template <bool C, class T = void>
using enable_if_t = typename enable_if<C, T>::type;

template <bool C, class A, class B>
struct conditional {
  using type = A;
};

template <class A, class B>
struct conditional<false, A, B> {
  using type = B;
};

template <bool C, class A, class B>
using conditional_t = typename conditional<C, A, B>::type;

template <class T>
struct numeric_limits {
  static constexpr T max() {
    if constexpr (__is_same(T, float))
      return __FLT_MAX__;
    else if constexpr (__is_same(T, half))
      return T(65504.0f);
    else if constexpr (__is_same(T, bfloat))
      return T(0x1.fep127f);
    else
      return T(~0ul >> (64 - 8 * sizeof(T) + __is_signed(T)));
  }
  static constexpr T lowest() {
    if constexpr (__is_floating_point(T))
      return -max();
    else
      return T(~max());
  }
  static constexpr T min() {
    if constexpr (__is_floating_point(T))
      return T(__is_same(T, half) ? 0x1p-14f : __FLT_MIN__);
    else
      return lowest();
  }
  static constexpr T infinity() { return T(INFINITY); }
  static constexpr T quiet_NaN() { return T(NAN); }
};

}  // namespace metal
