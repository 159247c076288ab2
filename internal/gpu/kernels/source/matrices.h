#include "convert.h"
#include "product.h"

// The factors of a product of matrices, which may lie in any order. The right one is stored as the type Stored.
#define HAS_BORDER 0

PARAMETERS(Index batches, Index rows, Index columns, Index depth, Index bias_step, const T *a, Index a_row, Index a_level,
           const Stored *b, Index b_column, Index b_level, int rank, Index shape[AXES], Index a_strides[AXES],
           Index b_strides[AXES]);

typedef Index Row;
typedef Index Column;
typedef Index Level;

DEVICE Row row_of(const Job *job, Index batch, Index row) {
  return offset_of(batch, job->rank, job->shape, job->a_strides) + row * job->a_row;
}

DEVICE Column column_of(const Job *job, Index batch, Index column) {
  return offset_of(batch, job->rank, job->shape, job->b_strides) + column * job->b_column;
}

DEVICE Level level_of(const Job *job, Run run, Index k) { return (Index)run.first + k; }
DEVICE bool has_term(const Job *job, Row row, Level level) { return true; }
DEVICE T left_factor(const Job *job, Row row, Level level) { return job->a[row + level * job->a_level]; }
DEVICE T right_factor(const Job *job, Column column, Level level) { return WIDENED(job->b[column + level * job->b_level]); }

DEVICE Index place_of(const Job *job, Index batch, Index row, Index column) {
  return (batch * job->rows + row) * job->columns + column;
}
