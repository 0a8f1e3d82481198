// What kernels and runtime.cpp share.
#pragma once

struct ThreadIds {
  unsigned in_grid[3], in_group[3], group[3];
  unsigned group_size[3], full_group_size[3], grid_size[3];
  unsigned index;  // in the threadgroup
};

// The value that each lane brought to a SIMD-group call, and a mask of the lanes that came.
struct Exchange {
  unsigned mask, padding[7];
  unsigned char values[32][32];
};

// A lane's two neighbours in one row of an 8 x 8 matrix, in the layout that MLX's own kernels assume.
struct Fragment {
  float left, right;
  static unsigned row(unsigned lane) { return (lane / 4 & 4) + lane / 2 % 4; }
  static unsigned column(unsigned lane) { return (lane / 4 & 2) * 2 + lane % 2 * 2; }
  static unsigned lane(unsigned r, unsigned c) { return (r & 4) * 4 + (c & 4) * 2 + (r & 3) * 2 + (c & 2) / 2; }
};

// A site names a call in the source, so that threads which wait at different calls can be told apart.
enum { SITES_PER_LINE = 1024 };
#define SIM_SITE unsigned site = __builtin_LINE() * SITES_PER_LINE + __builtin_COLUMN()

extern "C" {
unsigned sim_lane();
void sim_barrier(bool whole_threadgroup, unsigned site);
const Exchange* sim_exchange(const void* value, unsigned size, unsigned site);
Fragment sim_multiply(Fragment a, Fragment b, Fragment c, unsigned site);
void sim_aligned(unsigned long address, unsigned long alignment);
void sim_atomic(unsigned long address, unsigned size, bool reads, bool writes);
}
