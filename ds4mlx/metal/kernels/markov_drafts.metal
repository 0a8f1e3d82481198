// The end of the chain. One threadgroup for each draft: its token, and its confidence given the token before it.
#include "markov.h"

const uint index = thread_index_in_threadgroup, draft = threadgroup_position_in_grid.x;
threadgroup uint2 scratch[2][THREADS / 32];
threadgroup float sums[THREADS / 32];

const uint token = winner(bids + draft * 2 * PARTS, scratch[0], index);
const size_t last = draft == 0 ? uint(first[0]) : winner(bids + (draft - 1) * 2 * PARTS, scratch[1], index);

float sum = 0.0f;
for (uint i = 4 * index; i < DIM + RANK; i += 4 * THREADS) {
  sum += dot(i < DIM ? load4(hidden + draft * DIM + i) : load4(embed + last * RANK + (i - DIM)), load4(weight + i));
}
sum = group_sum(sum, sums, index);
if (index == 0) {
  drafts[draft] = int(token);
  confidence[draft] = sum;
}
