// One thread for each four channels (x) of each row (y), across all streams.
#include "hyper.h"

const uint channel = 4 * thread_position_in_grid.x;
const size_t row = thread_position_in_grid.y, at = row * STREAMS * DIM + channel;
if (channel >= DIM) return;
UNROLL for (int j = 0; j < STREAMS; j++) {
  const float4 stream =
      write_stream(j, streams + at, y + row * DIM + channel, post + row * STREAMS, comb + row * STREAMS * STREAMS);
  store4(written + at + j * DIM, stream);
}
