// One thread for each block (x) of each row (y).

const int count = scores_shape[1], blocks = (count + BLOCK_SIZE - 1) / BLOCK_SIZE;
const int block = thread_position_in_grid.x, first = block * BLOCK_SIZE;
const size_t row = thread_position_in_grid.y;
if (block >= blocks) return;

const int newest = visible[row] - 1;
float peak = newest >= first && newest < first + BLOCK_SIZE ? INFINITY : -INFINITY;
for (int i = 0; i < BLOCK_SIZE; i++) {
  if (first + i < count) peak = max(peak, scores[row * count + first + i]);
}
best[row * blocks + block] = peak;
