// Fibers never run at once, so atomics are plain accesses that the race check lets through.
#pragma once

namespace metal {

enum memory_order { memory_order_relaxed };

template <class T>
struct atomic {
  T value;
};
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_float = atomic<float>;

#define SIM_RMW(AS, f, reads, e)                                                                       \
  template <class T>                                                                                   \
  __attribute__((no_sanitize("thread"))) T f(volatile AS atomic<T>* p, sim::same<T> b, memory_order) { \
    sim_atomic(size_t(p), sizeof(T), reads, true);                                                     \
    T a = p->value;                                                                                    \
    p->value = e;                                                                                      \
    return a;                                                                                          \
  }

#define SIM_ATOMICS(AS)                                                                                             \
  SIM_RMW(AS, atomic_store_explicit, false, b)                                                                      \
  SIM_RMW(AS, atomic_exchange_explicit, true, b) SIM_RMW(AS, atomic_fetch_add_explicit, true, a + b) SIM_RMW(       \
      AS, atomic_fetch_or_explicit, true, a | b) SIM_RMW(AS, atomic_fetch_max_explicit, true, max(a, b))            \
      SIM_RMW(AS, atomic_fetch_min_explicit, true, min(a, b)) template <class T>                                    \
      __attribute__((no_sanitize("thread"))) T atomic_load_explicit(const volatile AS atomic<T>* p, memory_order) { \
    sim_atomic(size_t(p), sizeof(T), true, false);                                                                  \
    return p->value;                                                                                                \
  }
SIM_ATOMICS(device)
SIM_ATOMICS(threadgroup)

}  // namespace metal
