#include "images.h"

// The factors of a convolution, or of one phase of its images' gradient. A row is a window. The filters are
// [height, width, channels, batches, columns], and the taps of a window lie tap_step apart in them from first_tap on.
// The results lie a period apart in images of out_lengths, from the pixel first on.
PARAMETERS(const T *filters, Index first_tap, Index tap_step[2], Index out_lengths[2], Index first[2], Index period[2]);

DEVICE Row row_of(const Job *job, Index batch, Index row) {
  Row r = window_at(job, row);
  r.offset += batch * job->channels;
  return r;
}

DEVICE Level level_of(const Job *job, Run run, Index k) {
  const Index index = (Index)run.first + k, tap = index / job->channels;
  const Index in_filter = job->first_tap + tap / job->taps[1] * job->tap_step[0] + tap % job->taps[1] * job->tap_step[1];
  const Level level = {term_at(job, index), (in_filter * job->channels + index % job->channels) * job->batches * job->columns};
  return level;
}

DEVICE T right_factor(const Job *job, Column column, Level level) { return job->filters[level.right + column]; }

DEVICE Index place_of(const Job *job, Index batch, Index row, Index column) {
  const Index line = row / job->grid[1];
  const Index y = line / job->grid[0] * job->out_lengths[0] + job->first[0] + line % job->grid[0] * job->period[0];
  const Index pixel = y * job->out_lengths[1] + job->first[1] + row % job->grid[1] * job->period[1];
  return (pixel * job->batches + batch) * job->columns + column;
}
