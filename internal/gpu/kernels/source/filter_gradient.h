#include "images.h"

// The factors of the gradient of a convolution's filters. A row is a term of the window, and a level is a window. The rows
// and columns of a run's rectangle lie so many windows apart.
PARAMETERS(const T *outer, Index row_step, Index column_step);

DEVICE Row row_of(const Job *job, Index batch, Index row) {
  Row r = term_at(job, row);
  r.offset += batch * job->channels;
  return r;
}

DEVICE Level level_of(const Job *job, Run run, Index k) {
  const Index width = (Index)run.width;
  const Index index = (Index)run.first + (width ? k / width * job->row_step + k % width * job->column_step : k);
  const Level level = {window_at(job, index), index * job->batches * job->columns};
  return level;
}

DEVICE T right_factor(const Job *job, Column column, Level level) { return job->outer[level.right + column]; }

DEVICE Index place_of(const Job *job, Index batch, Index row, Index column) {
  const Index filter = batch * job->columns + column;
  return (filter * job->channels + row % job->channels) * job->taps[0] * job->taps[1] + row / job->channels;
}
