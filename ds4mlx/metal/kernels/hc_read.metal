// One thread for each four channels (x) of each row (y).
#include "hyper.h"

const uint channel = 4 * thread_position_in_grid.x;
const size_t row = thread_position_in_grid.y;
if (channel >= DIM) return;
float4 values[STREAMS];
load_streams(streams + row * STREAMS * DIM + channel, values);
store4(x + row * DIM + channel, read_streams(values, pre + row * STREAMS));
