// Four channels at a time, as floats. Widths are multiples of 32, so every quad is aligned.

// Arrays stay in registers only if the loops over them are unrolled.
#define UNROLL _Pragma("clang loop unroll(full)")

template <typename U>
METAL_FUNC float4 load4(const device U* from) {
  const vec<U, 4> v = *reinterpret_cast<const device vec<U, 4>*>(from);
  return float4(static_cast<float>(v[0]), static_cast<float>(v[1]), static_cast<float>(v[2]), static_cast<float>(v[3]));
}

template <typename U>
METAL_FUNC void store4(device U* to, float4 v) {
  UNROLL for (int i = 0; i < 4; i++) to[i] = static_cast<U>(v[i]);
}

// What a round trip through an array of U would leave.
template <typename U>
METAL_FUNC float4 rounded_to(float4 v) {
  UNROLL for (int i = 0; i < 4; i++) v[i] = static_cast<float>(static_cast<U>(v[i]));
  return v;
}
