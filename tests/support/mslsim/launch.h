// One launch of a compiled kernel over MLX's arrays: the bytes that it sees, its runs, and the checks on what it wrote.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "mlx/array.h"

namespace mslsim {

namespace mx = mlx::core;

using Size3 = std::array<unsigned, 3>;
using Loads = std::map<std::string, size_t>;  // bytes by buffer

struct KernelError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What Metal compiles once: a kernel's source for one set of dtypes and address spaces.
struct Variant {
  std::string name;
  std::vector<std::string> input_names, output_names;
  bool row_contiguous;
  std::vector<std::string> whole_buffers;  // the inputs that may be read past their end, up to that of their buffer

  std::vector<std::string> buffers;  // in the order of the signature
  std::string library;               // the path of the compiled code
  uintptr_t table = 0;               // its `sim_kernel`; zero for a kernel that does nothing
  uintptr_t dispatch = 0;            // runtime.cpp's `sim_dispatch`
  bool checked = false;              // whether it was compiled with the checks on loads and stores
  std::string build_error;           // the compiler's complaint, if it was not compiled
  bool built = false;                // whether a lazy launch has asked for it yet
};

struct Launch {
  std::shared_ptr<Variant> variant;
  Size3 grid, threadgroup;
  std::vector<int> orders;
  std::vector<std::string> initial;  // for each output, the bytes of the element that fills it; none without init_value
};

// An array's memory. Unlike the array, this holds no reference, so MLX may still update the array in place.
struct View {
  explicit View(const mx::array& array);

  char* data;
  size_t offset, buffer_size;  // of `data` in its buffer, and of that buffer
  size_t itemsize, nbytes;
  bool row_contiguous, floating;
  std::vector<int> shape;
  std::vector<int64_t> strides;
};

// Runs the launch in each of its orders and fills the outputs, or throws KernelError.
Loads run(const Launch& launch, const std::vector<View>& inputs, const std::vector<View>& outputs);

// Zeroes memory without making its pages resident.
void clear(const View& view);

}  // namespace mslsim
