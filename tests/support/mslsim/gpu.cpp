// The Python module that launches kernels: at once, or as lazy MLX primitives that fail where Metal's do.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <mutex>

#include "launch.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"

namespace nb = nanobind;

namespace mslsim {
namespace {

constexpr size_t MAX_THREADS = 1024;

using Arrays = std::vector<mx::array>;
using Shapes = std::vector<std::vector<int>>;
using Record = std::tuple<std::string, Size3, Size3, Loads>;

// A planted failure. It lets `after` matching launches pass, and then strikes `times` of them.
struct Fault {
  std::string message;
  std::string kernel;  // a part of the kernel's name
  int min_rows;        // of its first output
  long after, times;
};

// What one simulator's launches share, from any thread.
struct Gpu {
  std::mutex mutex;
  std::vector<Fault> build_faults, run_faults;
  std::vector<std::string> builds;
  long launches = 0;
  bool recording = false;
  std::vector<Record> records;

  void record(const Launch& launch, Loads loads) {
    const std::lock_guard lock(mutex);
    if (recording) records.emplace_back(launch.variant->name, launch.grid, launch.threadgroup, std::move(loads));
  }
};

// The message of the first fault that strikes this launch, or nothing.
std::string strike(std::vector<Fault>& faults, const std::string& name, int rows) {
  for (Fault& fault : faults) {
    if (!fault.times || rows < fault.min_rows || name.find(fault.kernel) == name.npos || fault.after-- > 0) continue;
    fault.times--;
    return fault.message;
  }
  return {};
}

void check_threads(const Launch& launch) {
  const size_t threads = size_t(launch.threadgroup[0]) * launch.threadgroup[1] * launch.threadgroup[2];
  if (threads > MAX_THREADS) {
    throw std::invalid_argument("Thread group size (" + std::to_string(threads) +
                                ") is greater than  the maximum allowed threads per threadgroup (1024).");
  }
  if (!threads || std::ranges::count(launch.grid, 0)) throw std::invalid_argument("The launch has no threads.");
}

std::vector<View> views(const Arrays& arrays) { return {arrays.begin(), arrays.end()}; }

void allocate(Arrays& outputs) {
  for (mx::array& output : outputs) output.set_data(mx::allocator::malloc(output.nbytes()));
}

// Leaves NaN where work was lost. Integers become 0, as the CPU's operations would crash on a wild index.
void spoil(const std::vector<View>& outputs) {
  for (const View& output : outputs) std::memset(output.data, output.floating ? 0xff : 0, output.nbytes);
}

// The stand-in for MLX's CustomKernel. The evaluating thread builds and encodes it, and the stream's thread runs it.
class LazyKernel : public mx::Primitive {
 public:
  LazyKernel(mx::Stream stream, std::shared_ptr<Gpu> gpu, Launch launch)
      : Primitive(stream), gpu_(std::move(gpu)), launch_(std::move(launch)) {}

  const char* name() const override { return "CustomKernel"; }

  void eval_gpu(const Arrays&, Arrays&) override { throw std::logic_error("There is no GPU."); }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    allocate(outputs);
    const std::string failure = encode(outputs[0].ndim() ? outputs[0].shape(0) : 1);
    auto task = [gpu = gpu_, launch = launch_, from = views(inputs), to = views(outputs), failure] {
      try {
        if (!failure.empty()) throw std::runtime_error(failure);
        gpu->record(launch, run(launch, from, to));
      } catch (...) {
        spoil(to);
        throw;  // MLX keeps it with the stream and raises it at the next wait, as it does a command buffer's error
      }
    };
    mx::cpu::get_command_encoder(stream()).dispatch(std::move(task));
  }

 private:
  // Throws what Metal finds before a launch runs. Returns the error of its command buffer, if that is to fail.
  std::string encode(int rows) {
    const std::lock_guard lock(gpu_->mutex);
    Variant& variant = *launch_.variant;
    if (!variant.built) {
      gpu_->builds.push_back(variant.name);
      const std::string error = variant.build_error + strike(gpu_->build_faults, variant.name, rows);
      if (!error.empty()) {
        throw std::runtime_error("[metal::Device] Unable to build metal library from source\n" + error + "\n");
      }
      variant.built = true;
    }
    check_threads(launch_);
    gpu_->launches++;
    return strike(gpu_->run_faults, variant.name, rows);
  }

  std::shared_ptr<Gpu> gpu_;
  Launch launch_;
};

// An operation that waits for its inputs and takes its output's memory, but computes nothing.
class Skipped : public mx::UnaryPrimitive {
 public:
  using UnaryPrimitive::UnaryPrimitive;

  const char* name() const override { return "Skipped"; }

  void eval_gpu(const Arrays&, mx::array&) override { throw std::logic_error("There is no GPU."); }

  void eval_cpu(const Arrays&, mx::array& output) override {
    output.set_data(mx::allocator::malloc(output.nbytes()));
    mx::cpu::get_command_encoder(stream()).dispatch(clear, View(output));
  }
};

mx::Stream own_stream() { return mx::default_stream(mx::Device::cpu); }

Arrays launch_lazily(std::shared_ptr<Gpu> gpu, const Launch& launch, const Arrays& inputs, const Shapes& shapes,
                     const std::vector<mx::Dtype>& dtypes) {
  std::vector<mx::Shape> sizes;
  for (const auto& shape : shapes) sizes.emplace_back(shape.begin(), shape.end());
  return mx::array::make_arrays(sizes, dtypes, std::make_shared<LazyKernel>(own_stream(), gpu, launch), inputs);
}

Arrays launch_now(std::shared_ptr<Gpu> gpu, const Launch& launch, const Arrays& inputs, const Shapes& shapes,
                  const std::vector<mx::Dtype>& dtypes) {
  const nb::gil_scoped_release unlocked;
  try {
    check_threads(launch);
  } catch (const std::invalid_argument& error) {
    throw KernelError(error.what());
  }
  mx::eval(inputs);
  Arrays outputs;
  for (size_t i = 0; i < shapes.size(); i++) {
    const mx::Shape shape(shapes[i].begin(), shapes[i].end());
    size_t nbytes = dtypes[i].size();
    for (int size : shape) nbytes *= size;
    outputs.emplace_back(mx::allocator::malloc(nbytes), shape, dtypes[i]);
  }
  gpu->record(launch, run(launch, views(inputs), views(outputs)));
  return outputs;
}

// The Python objects are handles, so that no primitive owns one: MLX frees primitives without the interpreter's lock.
struct GpuHandle {
  std::shared_ptr<Gpu> gpu = std::make_shared<Gpu>();
};
struct VariantHandle {
  std::shared_ptr<Variant> variant;
};

// Wraps a function of a Gpu as a method of its handle, which holds the Gpu's lock.
template <typename Result, typename... Arguments>
auto locked(Result (*function)(Gpu&, Arguments...)) {
  return [function](GpuHandle& self, Arguments... arguments) {
    const std::lock_guard lock(self.gpu->mutex);
    return function(*self.gpu, arguments...);
  };
}

}  // namespace

NB_MODULE(mslsim_gpu, m) {
  using namespace nb::literals;
  using Names = std::vector<std::string>;
  nb::module_::import_("mlx.core");

  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const KernelError& error) {
      PyErr_SetString(nb::module_::import_("tests.support.mslsim.errors").attr("KernelError").ptr(), error.what());
    }
  });

  nb::class_<VariantHandle>(m, "Variant")
      .def(
          "__init__",
          [](VariantHandle* self, std::string name, Names inputs, Names outputs, bool row_contiguous, Names whole,
             Names buffers, std::string library, uintptr_t table, uintptr_t dispatch, bool checked, std::string error) {
            new (self) VariantHandle{std::make_shared<Variant>(Variant{
                name, inputs, outputs, row_contiguous, whole, buffers, library, table, dispatch, checked, error})};
          },
          "name"_a, "inputs"_a, "outputs"_a, "row_contiguous"_a, "whole_buffers"_a, "buffers"_a = Names(),
          "library"_a = "", "table"_a = 0, "dispatch"_a = 0, "checked"_a = false, "build_error"_a = "");

  nb::class_<GpuHandle>(m, "Gpu")
      .def(nb::init<>())
      .def("launch",
           [](GpuHandle& self, const VariantHandle& handle, bool lazy, const Arrays& inputs, const Shapes& shapes,
              const std::vector<mx::Dtype>& dtypes, Size3 grid, Size3 threadgroup, std::vector<int> orders,
              const std::vector<nb::bytes>& initial) {
             Launch launch{handle.variant, grid, threadgroup, orders};
             for (const nb::bytes& element : initial) launch.initial.emplace_back(element.c_str(), element.size());
             return (lazy ? launch_lazily : launch_now)(self.gpu, launch, inputs, shapes, dtypes);
           })
      .def("fail_builds", locked(+[](Gpu& gpu, std::string message, std::string kernel) {
             gpu.build_faults.push_back({message, kernel, 0, 0, std::numeric_limits<long>::max()});
           }))
      .def("fail_runs",
           locked(+[](Gpu& gpu, std::string message, std::string kernel, int min_rows, long after, long times) {
             gpu.run_faults.push_back({message, kernel, min_rows, after, times});
           }))
      .def("clear_faults", locked(+[](Gpu& gpu) {
             gpu.build_faults.clear();
             gpu.run_faults.clear();
           }))
      .def("take_records", locked(+[](Gpu& gpu, bool keep_recording) {
             gpu.recording = keep_recording;
             return std::exchange(gpu.records, {});
           }))
      .def_prop_ro("builds", locked(+[](Gpu& gpu) { return gpu.builds; }))
      .def_prop_ro("launches", locked(+[](Gpu& gpu) { return gpu.launches; }));

  m.def("skipped", [](const mx::array& like, const Arrays& inputs) {
    return mx::array(like.shape(), like.dtype(), std::make_shared<Skipped>(own_stream()), inputs);
  });
}

}  // namespace mslsim
