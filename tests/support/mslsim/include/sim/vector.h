// Vectors. One that lies in a buffer is checked for alignment when it is copied.
#pragma once

namespace sim {

template <class T>
struct id {
  using type = T;
};

template <class T>
using same = typename id<T>::type;

template <class T>
concept scalar = __is_arithmetic(T);

template <class T>
concept bf16 = __is_same(T, bfloat);

template <class T, int N>
struct fields {
  T v[N];
};

template <class T>
struct fields<T, 2> {
  union {
    T v[2];
    struct {
      T x, y;
    };
  };
};

template <class T>
struct fields<T, 3> {
  union {
    T v[3];
    struct {
      T x, y, z;
    };
  };
};

template <class T>
struct fields<T, 4> {
  union {
    T v[4];
    struct {
      T x, y, z, w;
    };
  };
};
}  // namespace sim

namespace metal {

#define SIM_EACH for (int i = 0; i < N; i++)

template <class T, int N, bool Packed = false>
struct alignas(Packed ? sizeof(T) : sizeof(T) * (N == 3 ? 4 : N)) vec : sim::fields<T, N> {
  vec() = default;
  template <sim::scalar S>
  constexpr vec(S s) : sim::fields<T, N>{} {
    SIM_EACH this->v[i] = T(s);
  }
  template <class... A>
    requires(sizeof...(A) > 1)
  constexpr vec(A... a) : sim::fields<T, N>{} {
    static_assert((width((A*)0) + ...) == N, "wrong number of vector components");
    int n = 0;
    (put(n, a), ...);
  }
  // C++ cannot copy a class across address spaces, so spell each one out.
#define SIM_FROM(AS)                                                             \
  template <class U, bool P>                                                     \
  explicit(!__is_same(T, U)) vec(const AS vec<U, N, P>& o) {                     \
    if (!__is_same(AS int, int)) sim_aligned(size_t(&o), alignof(vec<U, N, P>)); \
    SIM_EACH this->v[i] = T(o.v[i]);                                             \
  }
  SIM_FROM()
  SIM_FROM(device)
  SIM_FROM(constant)
  SIM_FROM(threadgroup)

#define SIM_TO(AS)                            \
  template <class = void>                     \
  void operator=(this AS vec& self, vec o) {  \
    sim_aligned(size_t(&self), alignof(vec)); \
    SIM_EACH self.v[i] = o.v[i];              \
  }
  SIM_TO(device)
  SIM_TO(threadgroup)
  template <class S>
  constexpr auto& operator[](this S&& self, int i) {
    return self.v[i];
  }

#define SIM_OP(op)                              \
  friend vec operator op(vec a, vec b) {        \
    SIM_EACH a.v[i] = T(a.v[i] op b.v[i]);      \
    return a;                                   \
  }                                             \
  template <class S>                            \
  void operator op## = (this S & self, vec b) { \
    self = vec(self) op b;                      \
  }
  SIM_OP(+)
  SIM_OP(-)
  SIM_OP(*)
  SIM_OP(/)
  SIM_OP(%)
  SIM_OP(&)
  SIM_OP(|)
  SIM_OP(^)
  SIM_OP(<<)
  SIM_OP(>>)

#define SIM_CMP(op)                               \
  friend vec<bool, N> operator op(vec a, vec b) { \
    vec<bool, N> r;                               \
    SIM_EACH r.v[i] = a.v[i] op b.v[i];           \
    return r;                                     \
  }
  SIM_CMP(<)
  SIM_CMP(>)
  SIM_CMP(<=)
  SIM_CMP(>=)
  SIM_CMP(==)
  SIM_CMP(!=)
  friend vec operator-(vec a) {
    SIM_EACH a.v[i] = -a.v[i];
    return a;
  }
  friend vec operator~(vec a) {
    SIM_EACH a.v[i] = ~a.v[i];
    return a;
  }

  // Read-only swizzles; add more as needed.
#define SIM_SWIZZLE(name, ...)                  \
  template <class S>                            \
  auto get_##name(this S&& s) {                 \
    return vec(s).template pick<__VA_ARGS__>(); \
  }                                             \
  __declspec(property(get = get_##name)) vec<T, sizeof(#name) - 1> name;
  SIM_SWIZZLE(xy, 0, 1)
  SIM_SWIZZLE(zw, 2, 3)
  SIM_SWIZZLE(xz, 0, 2)
  SIM_SWIZZLE(yw, 1, 3)
  SIM_SWIZZLE(yx, 1, 0)
  SIM_SWIZZLE(xyz, 0, 1, 2)
  template <int... I>
  auto pick() const {
    return vec<T, sizeof...(I)>(this->v[I]...);
  }

 private:
  static constexpr int width(void*) { return 1; }
  template <int M, bool P>
  static constexpr int width(vec<T, M, P>*) {
    return M;
  }
  template <sim::scalar S>
  constexpr void put(int& n, S s) {
    this->v[n++] = T(s);
  }
  template <int M, bool P>
  constexpr void put(int& n, vec<T, M, P> o) {
    for (int i = 0; i < M; i++) this->v[n++] = o.v[i];
  }
};

template <class T, int N>
using packed_vec = vec<T, N, true>;

#define SIM_VECS(T)                      \
  using T##2 = vec<T, 2>;                \
  using T##3 = vec<T, 3>;                \
  using T##4 = vec<T, 4>;                \
  using packed_##T##2 = vec<T, 2, true>; \
  using packed_##T##3 = vec<T, 3, true>; \
  using packed_##T##4 = vec<T, 4, true>;
SIM_VECS(bool)
SIM_VECS(char)
SIM_VECS(uchar)
SIM_VECS(short)
SIM_VECS(ushort)
SIM_VECS(int)
SIM_VECS(uint)
SIM_VECS(long)
SIM_VECS(ulong)
SIM_VECS(half)
SIM_VECS(bfloat)
SIM_VECS(float)

}  // namespace metal
