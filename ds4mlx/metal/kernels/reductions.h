// Sums and orderings that several kernels share.

// The sum over a threadgroup of THREADS threads, which all receive it. Each use needs its own `scratch`.
template <typename U>
METAL_FUNC U group_sum(U value, threadgroup U* scratch, uint index) {
  value = simd_sum(value);
  if (index % 32 == 0) scratch[index / 32] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  U total = 0;
  for (int i = 0; i < THREADS / 32; i++) total += scratch[i];
  return total;
}

// An integer that sorts as the float does. Both zeros tie, and it is never 0, which can then mean "none".
METAL_FUNC uint sort_key(float x) {
  const uint bits = x == 0.0f ? 0u : as_type<uint>(x);
  return max(bits >> 31 != 0 ? ~bits : bits | 0x80000000u, 1u);
}

METAL_FUNC float logistic(float x) { return 1.0f / (1.0f + precise::exp(-x)); }
