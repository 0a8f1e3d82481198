#include "launch.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <mutex>
#include <regex>

#include "dispatch.h"

namespace mslsim {
namespace {

constexpr size_t ALIGNMENT = 256;  // of a Metal buffer
constexpr size_t GUARD_BYTES = 1 << 16, PAGE_BYTES = 4096;

std::mutex one_dispatch;  // runtime.cpp has one set of fibers for the whole process

// The memory that one launch binds, by the name of each buffer.
class Bindings {
 public:
  void bind(const std::string& name, char* data, size_t size, char* written = nullptr) {
    const auto entry = buffers_.try_emplace(name).first;
    entry->second = {entry->first.c_str(), data, size, written, 0};
  }

  // Aligned memory with unowned bytes on either side, so that an overrun lands in no other buffer.
  char* allocate(size_t size) {
    char* start = blocks_.emplace_back(new char[size + 2 * GUARD_BYTES]).get() + GUARD_BYTES;
    return start - reinterpret_cast<uintptr_t>(start) % ALIGNMENT;
  }

  void bind_copy(const std::string& name, const void* data, size_t size, size_t offset = 0) {
    char* copy = allocate(size) + offset % ALIGNMENT;
    std::copy_n(static_cast<const char*>(data), size, copy);
    bind(name, copy, size);
  }

  const Buffer& operator[](const std::string& name) const { return buffers_.at(name); }

 private:
  std::map<std::string, Buffer> buffers_;
  std::deque<std::unique_ptr<char[]>> blocks_;
};

char* copy_in_row_order(const View& view, size_t axis, const char* from, char* to) {
  if (axis == view.shape.size()) return std::copy_n(from, view.itemsize, to);
  for (int64_t i = 0; i < view.shape[axis]; i++) {
    to = copy_in_row_order(view, axis + 1, from + i * view.strides[axis] * int64_t(view.itemsize), to);
  }
  return to;
}

// The bytes from a view's first element to its last.
size_t extent(const View& view) {
  if (view.row_contiguous || !view.nbytes) return view.nbytes;
  size_t last = 0;
  for (size_t axis = 0; axis < view.shape.size(); axis++) {
    if (view.strides[axis] < 0) throw KernelError("negative strides are not simulated");
    last += (view.shape[axis] - 1) * view.strides[axis];
  }
  return (last + 1) * view.itemsize;
}

// Binds an input as MLX does, with its shape, strides and rank if the kernel asks for them.
void bind_input(Bindings& bindings, const Variant& variant, const std::string& name, const View& view) {
  std::vector<int64_t> strides = view.strides;
  const int ndim = view.shape.size();
  const size_t size = std::ranges::count(variant.whole_buffers, name) ? view.buffer_size - view.offset : extent(view);
  if (variant.row_contiguous && !view.row_contiguous) {
    char* copy = bindings.allocate(view.nbytes);
    copy_in_row_order(view, 0, view.data, copy);
    bindings.bind(name, copy, view.nbytes);
    for (int64_t axis = ndim - 1, stride = 1; axis >= 0; stride *= view.shape[axis--]) strides[axis] = stride;
  } else if (variant.checked || (reinterpret_cast<uintptr_t>(view.data) - view.offset) % ALIGNMENT) {
    bindings.bind_copy(name, view.data, size, view.offset);
  } else {
    bindings.bind(name, view.data, size);
  }
  const auto bind_if_asked = [&](const char* suffix, const void* data, size_t bytes) {
    if (std::ranges::count(variant.buffers, name + suffix)) bindings.bind_copy(name + suffix, data, bytes);
  };
  bind_if_asked("_shape", view.shape.data(), ndim * sizeof(int));
  bind_if_asked("_strides", strides.data(), ndim * sizeof(int64_t));
  bind_if_asked("_ndim", &ndim, sizeof ndim);
}

void bind_output(Bindings& bindings, const std::string& name, const View& view, const std::string* initial) {
  char* data = bindings.allocate(view.nbytes);
  char* written = bindings.allocate(view.nbytes);
  std::memset(written, initial != nullptr, view.nbytes);
  std::memset(data, 0xff, view.nbytes);  // all ones read as NaN, or -1
  for (size_t at = 0; initial && at < view.nbytes; at += view.itemsize) initial->copy(data + at, view.itemsize);
  bindings.bind(name, data, view.nbytes, written);
}

// "kernel.metal:LINE: " for an address in a compiled kernel, or nothing if it has no line.
std::string source_line(const std::string& library, size_t address) {
  char frames[4096] = {}, hex[24];
  std::snprintf(hex, sizeof hex, "%#zx", address);
  const std::string quoted = "'" + std::regex_replace(library, std::regex("'"), "'\\''") + "'";
  if (FILE* pipe = popen(("addr2line -sie " + quoted + " " + hex).c_str(), "r")) {
    std::fread(frames, 1, sizeof frames - 1, pipe);
    pclose(pipe);
  }
  std::cmatch where;
  return std::regex_search(frames, where, std::regex(R"(kernel\.metal:\d+)")) ? where.str() + ": " : "";
}

Loads dispatch(const Launch& launch, const Bindings& bindings, int order) {
  const Variant& variant = *launch.variant;
  std::vector<Buffer> table;
  for (const std::string& name : variant.buffers) table.push_back(bindings[name]);
  Size3 threadgroup;
  std::ranges::transform(launch.threadgroup, launch.grid, threadgroup.begin(), std::ranges::min);

  const std::lock_guard lock(one_dispatch);
  size_t address;
  const char* error = reinterpret_cast<decltype(&sim_dispatch)>(variant.dispatch)(
      reinterpret_cast<const Kernel*>(variant.table), table.data(), table.size(), launch.grid.data(),
      threadgroup.data(), Order(order), &address);
  if (error) throw KernelError(source_line(variant.library, address) + error);
  Loads loads;
  for (const Buffer& buffer : table) loads[buffer.name] = buffer.loaded;
  return loads;
}

void require_written(const Buffer& output, size_t itemsize) {
  if (const auto* gap = static_cast<const char*>(std::memchr(output.written, 0, output.size))) {
    const size_t element = (gap - output.written) / itemsize;
    throw KernelError("element " + std::to_string(element) + " of output `" + output.name + "` was never written");
  }
}

}  // namespace

View::View(const mx::array& array)
    : data(const_cast<char*>(array.data<char>())),
      offset(array.offset()),
      buffer_size(array.nbytes() ? array.buffer_size() : 0),
      itemsize(array.itemsize()),
      nbytes(array.nbytes()),
      row_contiguous(array.flags().row_contiguous),
      floating(mx::issubdtype(array.dtype(), mx::floating)),
      shape(array.shape().begin(), array.shape().end()),
      strides(array.strides().begin(), array.strides().end()) {}

void clear(const View& view) {
  const size_t head = std::min(view.nbytes, -reinterpret_cast<uintptr_t>(view.data) % PAGE_BYTES);
  const size_t pages = (view.nbytes - head) / PAGE_BYTES * PAGE_BYTES;
  std::fill_n(view.data, head, 0);
  if (pages) madvise(view.data + head, pages, MADV_DONTNEED);
  std::fill(view.data + head + pages, view.data + view.nbytes, 0);
}

Loads run(const Launch& launch, const std::vector<View>& inputs, const std::vector<View>& outputs) {
  const Variant& variant = *launch.variant;
  if (!variant.table) {
    std::ranges::for_each(outputs, clear);
    return {};
  }
  Bindings bindings;
  for (size_t i = 0; i < inputs.size(); i++) bind_input(bindings, variant, variant.input_names[i], inputs[i]);
  Loads loads;
  for (size_t turn = 0; turn < launch.orders.size(); turn++) {
    for (size_t i = 0; i < outputs.size(); i++) {
      bind_output(bindings, variant.output_names[i], outputs[i], launch.initial.empty() ? nullptr : &launch.initial[i]);
    }
    loads = dispatch(launch, bindings, launch.orders[turn]);
    for (size_t i = 0; i < outputs.size(); i++) {
      const Buffer& output = bindings[variant.output_names[i]];
      if (variant.checked) require_written(output, outputs[i].itemsize);
      if (turn && !std::equal(output.data, output.data + output.size, outputs[i].data)) {
        throw KernelError("output `" + variant.output_names[i] + "` depends on the order in which threads run");
      }
      std::copy_n(output.data, output.size, outputs[i].data);
    }
  }
  return loads;
}

}  // namespace mslsim
