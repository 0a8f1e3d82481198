// 8 x 8 matrix products. Each lane holds a fragment of every matrix: two neighbours in one of its rows.
//
// A dot product does not mind the order of its channels, so we choose the one in which each lane's share is a run of
// consecutive channels, which it decodes straight into registers. Cut the channels into 8 runs of n; the f-th of n
// products takes the f-th channel of each run. A lane then holds two runs of one key (the left operand), and one run
// of two queries (the right).

METAL_FUNC int fragment_row(uint lane) { return int((lane / 4 & 4) + lane / 2 % 4); }

METAL_FUNC int fragment_column(uint lane) { return int((lane / 4 & 2) * 2 + lane % 2 * 2); }

// This lane's fragment of a * b + c.
METAL_FUNC float2 multiply_add(float2 a, float2 b, float2 c) {
  simdgroup_matrix<float, 8, 8> left, right, addend, result;
  reinterpret_cast<thread float2&>(left.thread_elements()) = a;
  reinterpret_cast<thread float2&>(right.thread_elements()) = b;
  reinterpret_cast<thread float2&>(addend.thread_elements()) = c;
  simdgroup_multiply_accumulate(result, left, right, addend);
  return reinterpret_cast<thread float2&>(result.thread_elements());
}

// Reductions over the four lanes that hold one row.
METAL_FUNC float row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

METAL_FUNC float row_max(float x) {
  x = max(x, simd_shuffle_xor(x, ushort(1)));
  return max(x, simd_shuffle_xor(x, ushort(8)));
}
