// What launch.cpp asks of runtime.cpp.
#pragma once

#include <cstddef>

struct ThreadIds;

enum Order { ASCENDING, DESCENDING, SHUFFLED };  // mirrored in runtime.py

struct Buffer {
  const char* name;
  char* data;
  size_t size;
  char* written;  // a flag for each byte; null for an input
  size_t loaded;
};

struct Kernel {  // mirrored in source.py and runtime.py
  void (*entry)(char** buffers, const ThreadIds* ids);
  char *shared, *shared_end;  // threadgroup memory
  char *image, *image_end;    // the whole library, with its constant tables
};

// Like dispatchThreads, `grid` counts threads. Returns null, or a message and where in the library it arose.
extern "C" const char* sim_dispatch(const Kernel* to_run, Buffer* table, int buffer_count, const unsigned* grid,
                                    const unsigned* threadgroup, Order order, size_t* address);
