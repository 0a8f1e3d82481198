// An allocator with the rules of MLX's Metal back end: its limits, its errors, its reuse and its wiring.
#pragma once

#include <sys/mman.h>

#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

#include "mlx/allocator.h"
#include "mlx/backend/common/buffer_cache.h"

namespace virtual_mac {

namespace mx = mlx::core;
using mx::allocator::Buffer;

struct Limits {
  size_t memory, working_set, buffer_length, buffer_count;
};

// A planted lack of memory. It lets `after` requests of at least `min_bytes` pass, and then refuses `times` of them.
struct Shortage {
  size_t min_bytes = 0;
  long after = 0, times = 0;
};

// While it is off it passes requests to MLX's own allocator. Each of the two frees what it gave.
class Allocator : public mx::allocator::Allocator {
 public:
  explicit Allocator(mx::allocator::Allocator& host) : host_(host) {}

  void start(Limits limits) {
    const std::lock_guard lock(mutex);
    limits_ = limits;
    memory_limit = cache_limit = std::min(limits.working_set * 3 / 2, limits.memory / 100 * 95);
    active = peak = new_buffers = wiring_changes = 0;
    shortage = {};
    on = true;
  }

  void stop() {
    const std::lock_guard lock(mutex);
    on = false;
    cache.clear();
    set_wired_limit(0);
    for (auto& [_, block] : blocks_) block.left_over = true;
  }

  // A higher limit wires the buffers that now fit, and a lower one unwires arbitrary buffers. The caller holds the lock.
  size_t set_wired_limit(size_t limit) {
    if (limit > limits_.working_set) {
      throw std::invalid_argument(
          "[metal::set_wired_limit] Setting a wired limit larger than the maximum working set size is not allowed.");
    }
    std::swap(limit, wired_limit);
    const bool too_low = HEAP_SIZE + wired > wired_limit;
    for (auto& [_, block] : blocks_) {
      if (!too_low) wire_if_it_fits(block);
      if (HEAP_SIZE + wired > wired_limit) unwire(block);
    }
    return limit;
  }

  Buffer malloc(size_t size) override {
    const std::lock_guard lock(mutex);
    if (!on || !size) return host_.malloc(size);
    if (size > limits_.buffer_length) {
      throw std::runtime_error("[metal::malloc] Attempting to allocate " + std::to_string(size) +
                               " bytes which is greater than the maximum allowed buffer size of " +
                               std::to_string(limits_.buffer_length) + " bytes.");
    }
    if (size > PAGE_BYTES) size += -size % PAGE_BYTES;
    if (shortage.times && size >= shortage.min_bytes && shortage.after-- <= 0) {
      shortage.times--;
      refuse(size);
    }
    Block* block = cache.reuse_from_cache(size);
    if (!block) block = create(size);
    active += block->size;
    peak = std::max(peak, active);
    if (cache.cache_size() > cache_limit) cache.release_cached_buffers(cache.cache_size() - cache_limit);
    return Buffer(handle(block->data));
  }

  void free(Buffer buffer) override {
    const std::lock_guard lock(mutex);
    const auto found = blocks_.find(buffer.ptr());
    if (found == blocks_.end()) return host_.free(buffer);
    Block* block = &found->second;
    if (block->left_over) return destroy(block);
    active -= block->size;
    if (cache.cache_size() >= cache_limit) return destroy(block);
    if (block->size >= MAPPED_BYTES) madvise(block->data, block->size, MADV_DONTNEED);
    cache.recycle_to_cache(block);
  }

  size_t size(Buffer buffer) const override {
    const std::lock_guard lock(mutex);
    const auto found = blocks_.find(buffer.ptr());
    return found == blocks_.end() ? host_.size(buffer) : found->second.size;
  }

 private:
  static constexpr size_t PAGE_BYTES = 16384, ALIGNMENT = 256;
  static constexpr size_t HEAP_BYTES = 256;        // MLX takes smaller buffers from a heap, which costs next to nothing
  static constexpr size_t HEAP_SIZE = 1 << 20;     // the heap is wired as one buffer
  static constexpr size_t MAPPED_BYTES = 4 << 20;  // from here, only the pages in use take this machine's memory

  struct Block {
    char* data;
    size_t size;
    size_t wired = 0;        // its bytes in the residency sets
    bool left_over = false;  // from a Mac that has been switched off, so no later one counts it or wires it
  };

  // Metal may count a small buffer as a whole page, so this does.
  void wire_if_it_fits(Block& block) {
    const size_t bytes = std::max(block.size, PAGE_BYTES);
    if (block.wired || block.left_over || block.size < HEAP_BYTES || HEAP_SIZE + wired + bytes > wired_limit) return;
    block.wired = bytes;
    wired += bytes;
    wiring_changes++;
  }

  void unwire(Block& block) {
    if (!block.wired) return;
    wired -= std::exchange(block.wired, 0);
    wiring_changes++;
  }

  [[noreturn]] static void refuse(size_t size) {
    throw std::runtime_error("[malloc] Unable to allocate " + std::to_string(size) + " bytes.");
  }

  // What a Buffer must hold for MLX to find `data` in it. `raw_ptr` adds a fixed distance.
  static void* handle(char* data) { return data - (static_cast<char*>(Buffer(data).raw_ptr()) - data); }

  Block* create(size_t size) {
    const size_t needed = active + cache.cache_size() + size;
    const size_t pressure = std::min(memory_limit, limits_.working_set / 100 * 95);
    if (needed >= pressure) cache.release_cached_buffers(needed - pressure);
    if (blocks_.size() >= limits_.buffer_count) cache.clear();
    if (blocks_.size() >= limits_.buffer_count) {
      throw std::runtime_error("[metal::malloc] Resource limit (" + std::to_string(limits_.buffer_count) +
                               ") exceeded.");
    }
    if (active + size > limits_.memory) refuse(size);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* data = size < MAPPED_BYTES ? std::aligned_alloc(ALIGNMENT, size + -size % ALIGNMENT)
                                     : mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (!data || data == MAP_FAILED) refuse(size);
    new_buffers += size >= HEAP_BYTES;
    Block& block = blocks_[handle(static_cast<char*>(data))] = {static_cast<char*>(data), size};
    wire_if_it_fits(block);
    return &block;
  }

  void destroy(Block* block) {
    unwire(*block);
    char* const data = block->data;
    const size_t size = block->size;
    blocks_.erase(handle(data));
    size < MAPPED_BYTES ? std::free(data) : void(munmap(data, size));
  }

  mx::allocator::Allocator& host_;
  Limits limits_{};
  std::unordered_map<const void*, Block> blocks_;  // live and cached, by handle

 public:
  mutable std::mutex mutex;  // guards all the members
  bool on = false;
  size_t active = 0, peak = 0, memory_limit = 0, cache_limit = 0, new_buffers = 0;
  size_t wired = 0, wired_limit = 0, wiring_changes = 0;
  Shortage shortage;
  mx::BufferCache<Block> cache{PAGE_BYTES, [](Block* b) { return b->size; }, [this](Block* b) { destroy(b); }};
};

}  // namespace virtual_mac
