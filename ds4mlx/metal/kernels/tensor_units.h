// The one product on an M5's tensor units. It needs Metal 4, and is called just as MLX's own kernels call it.
//
// Operands are made of 16 x 16 fragments. Lanes lie as in fragments.h, but each holds eight values: columns
// 4 * quarter to 4 * quarter + 3 of its row, then the same columns of the row eight below. As there, we order the
// channels so that a lane's share is a run of consecutive ones: the f-th fragment has the f-th four of each run.
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
#include "fragments.h"
#include "vectors.h"

METAL_FUNC int fragment_quarter(uint lane) { return fragment_column(lane) / 2; }

// Adds a * b0 to the fragment at `sums` and a * b1 to the one after it, in float32. If `transposed`, b0 and b1 are.
template <bool transposed>
METAL_FUNC void tensor_multiply_add(const thread bfloat* a, const thread bfloat* b0, const thread bfloat* b1,
                                    thread float* sums) {
  constexpr auto descriptor = mpp::tensor_ops::matmul2d_descriptor(
      16, 32, 16, false, transposed, true, mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
  mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> product;
  auto left = product.template get_left_input_cooperative_tensor<bfloat, bfloat, float>();
  auto right = product.template get_right_input_cooperative_tensor<bfloat, bfloat, float>();
  auto result = product.template get_destination_cooperative_tensor<metal::remove_addrspace_t<decltype(left)>,
                                                                    metal::remove_addrspace_t<decltype(right)>, float>();
  UNROLL for (short i = 0; i < 8; i++) {
    left[i] = a[i];
    right[i] = b0[i];
    right[8 + i] = b1[i];
  }
  UNROLL for (short i = 0; i < 16; i++) result[i] = sums[i];
  product.run(left, right, result);
  UNROLL for (short i = 0; i < 16; i++) sums[i] = result[i];
}

// Puts eight consecutive channels of a lane's upper (0) or lower (1) row into two consecutive fragments.
METAL_FUNC void place_octet(const thread float* values, int lower, thread bfloat* fragments) {
  UNROLL for (int i = 0; i < 8; i++) fragments[i / 4 * 8 + 4 * lower + i % 4] = bfloat(values[i]);
}
