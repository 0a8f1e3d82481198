// The Python module that makes MLX's CPU back end allocate and fail as its Metal back end does.
#include <nanobind/nanobind.h>

#include "allocator.h"
#include "interpose.h"
#include "mlx/compile.h"
#include "mlx/scheduler.h"

namespace nb = nanobind;

namespace virtual_mac {
namespace {

using Task = std::function<void()>;

Allocator* allocator;  // never destroyed, as arrays may outlive this module

mx::allocator::Allocator& (*mlx_allocator)();
bool (*mlx_over_memory_limit)();
void (*mlx_enqueue)(mx::scheduler::Scheduler*, mx::Stream, Task);

mx::allocator::Allocator& our_allocator() { return *allocator; }

// While this holds, `mx.eval` lets queued work finish before it queues more.
bool over_memory_limit() {
  const std::lock_guard lock(allocator->mutex);
  return allocator->on ? allocator->active > allocator->memory_limit : mlx_over_memory_limit();
}

// A CPU stream that has failed throws as the next task is queued, and MLX may then wait for that task for ever.
// So queue the task, and put the error back for the next wait to raise.
void enqueue(mx::scheduler::Scheduler* scheduler, mx::Stream stream, Task task) {
  try {
    mlx_enqueue(scheduler, stream, task);
  } catch (const std::runtime_error& error) {
    enqueue(scheduler, stream, [error] { throw error; });
    enqueue(scheduler, stream, std::move(task));
  }
}

// Wraps a function so that it holds the allocator's lock.
template <typename Result, typename... Arguments>
auto locked(Result (*function)(Arguments...)) {
  return [function](Arguments... arguments) {
    const std::lock_guard lock(allocator->mutex);
    return function(arguments...);
  };
}

}  // namespace

NB_MODULE(virtual_mac_backend, m) {
  allocator = new Allocator(mx::allocator::allocator());
  interpose("_ZN3mlx4core9allocator9allocatorEv", our_allocator, mlx_allocator);
  interpose("_ZN3mlx4core9allocator17over_memory_limitEv", over_memory_limit, mlx_over_memory_limit);
  interpose("_ZN3mlx4core9scheduler9Scheduler7enqueueENS0_6StreamESt8functionIFvvEE", enqueue, mlx_enqueue);

  m.def("start", [](size_t memory, size_t working_set, size_t buffer_length, size_t buffer_count) {
    allocator->start({memory, working_set, buffer_length, buffer_count});
  });
  m.def("stop", [] { allocator->stop(); });
  m.def("new_buffers", locked(+[] { return allocator->new_buffers; }));
  m.def("wired_bytes", locked(+[] { return allocator->wired; }));
  m.def("wiring_changes", locked(+[] { return allocator->wiring_changes; }));
  m.def("refuse", locked(+[](size_t bytes, long after, long times) { allocator->shortage = {bytes, after, times}; }));
  m.def("compile_without_fusing", [] { mx::set_compile_mode(mx::CompileMode::no_fuse); });

  // These replace the functions of the same names in mlx.core.
  m.def("get_active_memory", locked(+[] { return allocator->active; }));
  m.def("get_cache_memory", locked(+[] { return allocator->cache.cache_size(); }));
  m.def("get_peak_memory", locked(+[] { return allocator->peak; }));
  m.def("get_memory_limit", locked(+[] { return allocator->memory_limit; }));
  m.def("reset_peak_memory", locked(+[] { allocator->peak = 0; }));
  m.def("clear_cache", locked(+[] { allocator->cache.clear(); }));
  m.def("set_memory_limit", locked(+[](size_t limit) { return std::exchange(allocator->memory_limit, limit); }));
  m.def("set_wired_limit", locked(+[](size_t limit) { return allocator->set_wired_limit(limit); }));
  m.def("set_cache_limit", locked(+[](size_t limit) { return std::exchange(allocator->cache_limit, limit); }));
}

}  // namespace virtual_mac
