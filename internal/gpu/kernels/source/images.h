#include "product.h"

// What both kinds of product over images share. Their left factor is the images x, at the sum of two Spots, and nothing is
// unfolded. A batch is a group of channels. Each pair is for the height and the width.
#define HAS_BORDER 1

PARAMETERS(Index batches, Index rows, Index columns, Index depth, Index bias_step, const T *x, Index lengths[2],
           Index channels, Index grid[2], Index origin[2], Index step[2], Index taps[2], Index gap[2]);

typedef struct { Index y, x, offset; } Spot;

DEVICE Spot spot_at(const Job *job, Index y, Index x, Index rest) {
  const Spot s = {y, x, (y * job->lengths[1] + x) * job->batches * job->channels + rest};
  return s;
}

// window_at returns the corner of a window. Those form a grid in each image, and are counted through all.
DEVICE Spot window_at(const Job *job, Index index) {
  const Index line = index / job->grid[1], image = job->lengths[0] * job->lengths[1] * job->batches * job->channels;
  return spot_at(job, job->origin[0] + line % job->grid[0] * job->step[0], job->origin[1] + index % job->grid[1] * job->step[1],
                 line / job->grid[0] * image);
}

// term_at returns where a term lies in its window. They are counted by row, column and channel.
DEVICE Spot term_at(const Job *job, Index index) {
  const Index tap = index / job->channels;
  return spot_at(job, tap / job->taps[1] * job->gap[0], tap % job->taps[1] * job->gap[1], index % job->channels);
}

typedef Spot Row;
typedef Index Column;
typedef struct { Spot spot; Index right; } Level;

DEVICE bool has_term(const Job *job, Row row, Level level) {
  const Index y = row.y + level.spot.y, x = row.x + level.spot.x;
  return 0 <= y && y < job->lengths[0] && 0 <= x && x < job->lengths[1];
}

DEVICE T left_factor(const Job *job, Row row, Level level) { return job->x[row.offset + level.spot.offset]; }
DEVICE Column column_of(const Job *job, Index batch, Index column) { return batch * job->columns + column; }
