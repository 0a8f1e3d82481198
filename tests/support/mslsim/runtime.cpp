// Runs one dispatch on x86-64 Linux: a fiber for each GPU thread, one threadgroup at a time.
//
// Kernels are built with -fsanitize=thread but linked to the hooks at the end of this file, so every load and store
// is checked for bounds, races and initialisation. The hooks take no context, which is why the state here is static.
#include <sys/mman.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "dispatch.h"
#include "include/sim/runtime.h"

// Saves the callee-saved registers on this stack and resumes another.
extern "C" void sim_switch(void** save, void* load);
asm(".text\n.globl sim_switch\n.hidden sim_switch\nsim_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

namespace {

constexpr unsigned LANES = 32, MAX_THREADS = 1024, MAX_BUFFERS = 31;
constexpr size_t STACK_BYTES = 256 << 10;

enum State { READY, AT_SIMD_CALL, AT_SIMD_BARRIER, AT_BARRIER, DONE };
struct Fiber {
  void* stack_pointer;
  State state;
  unsigned site;  // where it waits
  ThreadIds ids;
};

// An epoch is the time between two barriers; a SIMD epoch is that between two calls that a SIMD group makes together.
struct Access {
  unsigned epoch, simd_epoch, thread;
  bool by_many_threads, by_many_simd_groups;
};
struct Shadow {  // of one byte of threadgroup memory
  Access write, read;
};

Kernel kernel;
std::span<Buffer> buffers;
char* arguments[MAX_BUFFERS];
char* stacks;
Fiber fibers[MAX_THREADS], *current;
void* scheduler;
alignas(32) Exchange arriving, exchanged[MAX_THREADS / LANES];
unsigned epoch, simd_epochs[MAX_THREADS / LANES];
std::vector<Shadow> shadows;
char error[512];
size_t error_address;

void park(State state, unsigned site) {
  current->state = state;
  current->site = site;
  sim_switch(&current->stack_pointer, scheduler);
}

// Ends the dispatch from inside a fiber. `caller` is the return address in the kernel.
[[noreturn]] void fail(void* caller, const char* format, ...) {
  char what[400];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  const unsigned* at = current->ids.in_grid;
  snprintf(error, sizeof error, "%s, thread (%u,%u,%u)", what, at[0], at[1], at[2]);
  error_address = static_cast<char*>(caller) - kernel.image - 1;
  park(DONE, 0);
  __builtin_unreachable();
}

// Memory checks

void check_threadgroup_memory(size_t offset, size_t size, bool write, bool atomic, void* caller) {
  const unsigned me = current->ids.index, simd_epoch = simd_epochs[me / LANES];
  auto other_simd_group = [&](const Access& a) { return a.by_many_simd_groups || a.thread / LANES != me / LANES; };
  auto other_lane = [&](const Access& a) {
    return a.simd_epoch == simd_epoch && (a.by_many_threads || a.thread != me);
  };
  for (Shadow& shadow : std::span(shadows).subspan(offset, size)) {
    if (!write && !shadow.write.epoch) fail(caller, "read of threadgroup memory not yet written (missing barrier?)");
    if (atomic) {
      if (write) shadow.write = {.epoch = ~0u};  // written, and in no epoch that could race
      continue;
    }
    const Access& opposite = write ? shadow.read : shadow.write;
    if (opposite.epoch == epoch && (other_simd_group(opposite) || other_lane(opposite))) {
      fail(caller, "race on threadgroup memory: %s with no barrier", write ? "write after read" : "read after write");
    }
    Access& last = write ? shadow.write : shadow.read;
    const bool joins = !write && last.epoch == epoch;
    last = {epoch, simd_epoch, me, joins && other_lane(last), joins && other_simd_group(last)};
  }
}

bool inside(const char* address, const void* start, size_t size) {
  return size_t(address - static_cast<const char*>(start)) < size;
}

[[noreturn]] void fail_out_of_bounds(const char* address, bool write, void* caller) {
  if (kernel.shared && labs(address - kernel.shared) < 65536) {
    fail(caller, "out-of-bounds access to threadgroup memory, offset %ld", address - kernel.shared);
  }
  const Buffer& nearest = *std::ranges::min_element(buffers, {}, [&](const Buffer& buffer) {
    return std::min(labs(address - buffer.data), labs(address - buffer.data - long(buffer.size)));
  });
  fail(caller, "out-of-bounds %s: nearest is `%s` (%zu bytes), offset %ld", write ? "write" : "read", nearest.name,
       nearest.size, address - nearest.data);
}

inline void check(const void* pointer, size_t size, bool write, void* caller, bool atomic = false) {
  const char* address = static_cast<const char*>(pointer);
  if (inside(address, stacks, MAX_THREADS * STACK_BYTES)) return;
  for (Buffer& buffer : buffers) {
    const size_t offset = address - buffer.data;
    if (offset >= buffer.size || size > buffer.size - offset) continue;
    if (write) {
      if (!buffer.written) fail(caller, "write to input `%s`", buffer.name);
      memset(buffer.written + offset, 1, size);
    } else {
      if (buffer.written && memchr(buffer.written + offset, 0, size)) {
        fail(caller, "read of output `%s` before it was written", buffer.name);
      }
      buffer.loaded += size;
    }
    return;
  }
  if (address >= kernel.shared && address + size <= kernel.shared_end) {
    return check_threadgroup_memory(address - kernel.shared, size, write, atomic, caller);
  }
  const bool constant_table = address >= kernel.image && address < (kernel.shared ? kernel.shared : kernel.image_end);
  const bool ours = inside(address, exchanged, sizeof exchanged) || inside(address, fibers, sizeof fibers) ||
                    inside(address, arguments, sizeof arguments);
  if (!ours && (write || !constant_table)) fail_out_of_bounds(address, write, caller);
}

// Scheduling

void allocate_stacks() {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  stacks = static_cast<char*>(mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0));
  for (size_t i = 0; i < MAX_THREADS; i++) mprotect(stacks + i * STACK_BYTES, 4096, PROT_NONE);
}

void fiber_main() {
  kernel.entry(arguments, &current->ids);
  park(DONE, 0);
}

// Makes a fiber for each thread of the threadgroup that `ids` names. Threadgroups at the grid's edge are smaller.
std::span<Fiber> start_threadgroup(ThreadIds ids) {
  unsigned* size = ids.group_size;
  for (int d = 0; d < 3; d++) {
    size[d] = std::min(ids.full_group_size[d], ids.grid_size[d] - ids.group[d] * ids.full_group_size[d]);
  }
  const unsigned count = size[0] * size[1] * size[2];
  for (unsigned i = 0; i < count; i++) {
    ids.index = i;
    ids.in_group[0] = i % size[0];
    ids.in_group[1] = i / size[0] % size[1];
    ids.in_group[2] = i / size[0] / size[1];
    for (int d = 0; d < 3; d++) ids.in_grid[d] = ids.group[d] * ids.full_group_size[d] + ids.in_group[d];
    // The tops are staggered so that they fall in different cache sets. sim_switch pops six registers, then returns.
    void** top = reinterpret_cast<void**>(stacks + (i + 1) * STACK_BYTES - i % 64 * 192);
    top[-2] = reinterpret_cast<void*>(fiber_main);
    fibers[i] = {top - 8, READY, 0, ids};
  }
  std::fill(kernel.shared, kernel.shared_end, char(0xff));
  shadows.assign(kernel.shared_end - kernel.shared, {});
  return {fibers, count};
}

// Wakes the threads that wait in `state`, which must all wait at one place. Returns their lanes as a mask.
unsigned wake(std::span<Fiber> threads, State state) {
  unsigned mask = 0, site = 0;
  for (Fiber& fiber : threads) {
    if (fiber.state != state) continue;
    if (mask && fiber.site != site) {
      snprintf(error, sizeof error, "divergent %s: threads wait at lines %u and %u",
               state == AT_BARRIER ? "barrier" : "SIMD-group call", site / SITES_PER_LINE, fiber.site / SITES_PER_LINE);
      return 0;
    }
    mask |= 1u << fiber.ids.index % LANES;
    site = fiber.site;
    fiber.state = READY;
  }
  return mask;
}

// Runs one SIMD group until all its lanes have ended or wait at a threadgroup barrier.
void run_simd_group(unsigned index, std::span<Fiber> lanes, const std::vector<unsigned>& lane_order) {
  do {
    for (unsigned lane : lane_order) {
      if (lane >= lanes.size() || lanes[lane].state != READY) continue;
      current = &lanes[lane];
      sim_switch(&scheduler, current->stack_pointer);
      if (*error) return;
    }
    simd_epochs[index]++;
    arriving.mask = wake(lanes, AT_SIMD_CALL);
    if (arriving.mask) exchanged[index] = arriving;
  } while (!*error && (arriving.mask || wake(lanes, AT_SIMD_BARRIER)));
}

void run_threadgroup(std::span<Fiber> threads, const std::vector<unsigned>& simd_order,
                     const std::vector<unsigned>& lane_order) {
  do {
    epoch++;
    for (unsigned index : simd_order) {
      const size_t first = index * LANES;
      if (first >= threads.size()) continue;
      run_simd_group(index, threads.subspan(first, std::min<size_t>(LANES, threads.size() - first)), lane_order);
      if (*error) return;
    }
  } while (wake(threads, AT_BARRIER));
}

std::vector<unsigned> turns(size_t count, Order order, std::mt19937& random) {
  std::vector<unsigned> sequence(count);
  std::iota(sequence.begin(), sequence.end(), 0);
  if (order == DESCENDING) std::ranges::reverse(sequence);
  if (order == SHUFFLED) std::ranges::shuffle(sequence, random);
  return sequence;
}

}  // namespace

extern "C" {

const char* sim_dispatch(const Kernel* to_run, Buffer* table, int buffer_count, const unsigned* grid,
                         const unsigned* threadgroup, Order order, size_t* address) {
  if (!stacks) allocate_stacks();
  kernel = *to_run;
  buffers = {table, size_t(buffer_count)};
  std::ranges::transform(buffers, arguments, &Buffer::data);
  *error = error_address = epoch = 0;

  ThreadIds ids{};
  unsigned groups[3];
  for (int d = 0; d < 3; d++) {
    ids.grid_size[d] = grid[d];
    ids.full_group_size[d] = threadgroup[d];
    groups[d] = (grid[d] + threadgroup[d] - 1) / threadgroup[d];
  }
  std::mt19937 random(order);
  const auto simd_order = turns(MAX_THREADS / LANES, order, random), lane_order = turns(LANES, order, random);
  for (unsigned group : turns(size_t(groups[0]) * groups[1] * groups[2], order, random)) {
    ids.group[0] = group % groups[0];
    ids.group[1] = group / groups[0] % groups[1];
    ids.group[2] = group / groups[0] / groups[1];
    run_threadgroup(start_threadgroup(ids), simd_order, lane_order);
    if (*error) break;
  }
  *address = error_address;
  return *error ? error : nullptr;
}

// What the Metal standard library calls (include/sim/runtime.h)

#define CALLER __builtin_return_address(0)

unsigned sim_lane() { return current->ids.index % LANES; }

void sim_barrier(bool whole_threadgroup, unsigned site) {
  park(whole_threadgroup ? AT_BARRIER : AT_SIMD_BARRIER, site);
}

const Exchange* sim_exchange(const void* value, unsigned size, unsigned site) {
  memcpy(arriving.values[sim_lane()], value, size);
  park(AT_SIMD_CALL, site);
  return &exchanged[current->ids.index / LANES];
}

Fragment sim_multiply(Fragment a, Fragment b, Fragment c, unsigned site) {
  const Fragment own[] = {a, b};
  const Exchange* all = sim_exchange(own, sizeof own, site);
  if (~all->mask) fail(CALLER, "matrix product without all 32 lanes");
  auto held = [&](unsigned row, unsigned column) {
    return reinterpret_cast<const Fragment*>(all->values[Fragment::lane(row, column)]);
  };
  const unsigned row = Fragment::row(sim_lane()), column = Fragment::column(sim_lane());
#pragma unroll
  for (unsigned k = 0; k < 8; k++) {
    const float factor = k % 2 ? held(row, k)[0].right : held(row, k)[0].left;
    c.left += factor * held(k, column)[1].left;
    c.right += factor * held(k, column)[1].right;
  }
  return c;
}

void sim_aligned(size_t address, size_t alignment) {
  if (address % alignment) fail(CALLER, "misaligned vector access");
}

void sim_atomic(size_t address, unsigned size, bool reads, bool writes) {
  if (reads) check(reinterpret_cast<void*>(address), size, false, CALLER, true);
  if (writes) check(reinterpret_cast<void*>(address), size, true, CALLER, true);
}

// What clang's instrumentation calls

#define ACCESS_HOOKS(size)                                                     \
  void __tsan_read##size(void* p) { check(p, size, false, CALLER); }           \
  void __tsan_write##size(void* p) { check(p, size, true, CALLER); }           \
  void __tsan_unaligned_read##size(void* p) { check(p, size, false, CALLER); } \
  void __tsan_unaligned_write##size(void* p) { check(p, size, true, CALLER); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

void __tsan_init() {}

void* __tsan_memset(void* to, int value, size_t size) {
  if (size) check(to, size, true, CALLER);
  return memset(to, value, size);
}

void* __tsan_memmove(void* to, void* from, size_t size) {
  if (size) {
    check(from, size, false, CALLER);
    check(to, size, true, CALLER);
  }
  return memmove(to, from, size);
}

void* __tsan_memcpy(void*, void*, size_t) __attribute__((alias("__tsan_memmove")));

void __ubsan_handle_out_of_bounds_abort() { fail(CALLER, "array index out of bounds"); }
void __ubsan_handle_add_overflow_abort() { fail(CALLER, "signed overflow"); }
void __ubsan_handle_sub_overflow_abort() { fail(CALLER, "signed overflow"); }
void __ubsan_handle_mul_overflow_abort() { fail(CALLER, "signed overflow"); }
void __ubsan_handle_negate_overflow_abort() { fail(CALLER, "signed overflow"); }
void __ubsan_handle_divrem_overflow_abort() { fail(CALLER, "integer division by zero"); }

// Float to bfloat, ties to even. libgcc 12 lacks it.
__bf16 __truncsfbf2(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  const uint16_t rounded = value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_bit_cast(__bf16, rounded);
}

}  // extern "C"
