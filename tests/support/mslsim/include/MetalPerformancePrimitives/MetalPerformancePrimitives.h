// The one product of Metal 4's tensor operations that we use: 16 x 16 times 16 x 32, within one SIMD group.
//
// Operands are made of 16 x 16 fragments, in the lane layout that MLX's own kernels assume (its steel/gemm/nax.h):
// a lane holds four neighbours in one row, and the same four in the row eight below.
#pragma once
#pragma clang system_header

#include <metal_stdlib>

namespace metal {

struct execution_simdgroup;

template <class T>
using remove_addrspace_t = T;

}  // namespace metal

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  int m, n, k;
  bool transpose_left, transpose_right, relaxed_precision;
  mode matmul_mode;
  constexpr matmul2d_descriptor(int m, int n, int k, bool left, bool right, bool relaxed, mode how)
      : m(m), n(n), k(k), transpose_left(left), transpose_right(right), relaxed_precision(relaxed), matmul_mode(how) {}
};

template <matmul2d_descriptor shape, class Scope>
struct matmul2d {
  static_assert(shape.m == 16 && shape.n == 32 && shape.k == 16 && !shape.transpose_left, "not simulated");
  static_assert(shape.matmul_mode == matmul2d_descriptor::mode::multiply_accumulate, "not simulated");
  using Left = metal::array<bfloat, 8>;
  using Right = metal::array<bfloat, 16>;
  using Sums = metal::array<float, 16>;

  template <class A, class B, class C>
  metal::array<A, 8> get_left_input_cooperative_tensor() {
    return {};
  }
  template <class A, class B, class C>
  metal::array<B, 16> get_right_input_cooperative_tensor() {
    return {};
  }
  template <class A, class B, class C>
  metal::array<C, 16> get_destination_cooperative_tensor() {
    return {};
  }

  // An element of a lane that has not come reads as NaN.
  __attribute__((no_sanitize("thread"))) void run(const Left& a, const Right& b, Sums& c, SIM_SITE) {
    const unsigned row = Fragment::row(sim_lane()), column = 2 * Fragment::column(sim_lane());
    float left[2][16];
    const Exchange* all = sim_exchange(&a, sizeof a, site);
    for (unsigned i = 0; i < 32; i++) left[i / 16][i % 16] = element(all, 0, row + i / 16 * 8, i % 16);
    all = sim_exchange(&b, sizeof b, site);
    for (unsigned side = 0; side < 2; side++) {
      for (unsigned j = 0; j < 4; j++) {
        for (unsigned k = 0; k < 16; k++) {
          const float right = shape.transpose_right ? element(all, side, column + j, k) : element(all, side, k, column + j);
          c.v[8 * side + j] += left[0][k] * right;
          c.v[8 * side + 4 + j] += left[1][k] * right;
        }
      }
    }
  }

 private:
  __attribute__((no_sanitize("thread"))) static float element(const Exchange* all, unsigned side, unsigned row,
                                                              unsigned column) {
    const unsigned lane = Fragment::lane(row % 8, column / 4 * 2);
    const unsigned bits = ((const ushort*)all->values[lane])[8 * side + row / 8 * 4 + column % 4];
    return all->mask >> lane & 1 ? __builtin_bit_cast(float, bits << 16) : NAN;
  }
};

}  // namespace mpp::tensor_ops
