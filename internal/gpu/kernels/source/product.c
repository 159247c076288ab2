#include "product.h"
#include "tile.h"

// A product is a batch of matrices of sums. What its factors are, and where its results go, is up to a header that comes
// before this file. That defines the types Row, Column and Level, a function that locates each, has_term, left_factor,
// right_factor and place_of. It also says whether the left factor HAS_BORDER, where has_term is false.
//
// Each launch takes some runs of the depth, or all of it if they are not listed. It leaves their sums in partials, which
// is [runs, batches, rows, columns], unless it finishes the results itself.
PARAMETERS(T *out, const T *bias, bool has_bias, bool relu, bool accumulates, const Run *runs, Index run_count, bool listed,
           T *partials, bool finishes);

DEVICE Run whole_depth(const Job *job) {
  const Run all = {0, job->depth, 0, 0};
  return all;
}

DEVICE Run run_at(const Job *job, Index index) { return job->listed ? job->runs[index] : whole_depth(job); }

// accumulated adds what is in the result's place, if that is asked for and the sum is whole.
DEVICE T accumulated(const Job *job, Index batch, Index row, Index column, T sum) {
  return job->accumulates && job->finishes ? OP(Add)(sum, job->out[place_of(job, batch, row, column)]) : sum;
}

DEVICE void finish(const Job *job, Index batch, Index row, Index column, T sum) {
  if (job->has_bias) sum = OP(Add)(sum, job->bias[batch * job->bias_step + column]);
  job->out[place_of(job, batch, row, column)] = job->relu ? OP(Relu)(sum) : sum;
}

DEVICE void store(const Job *job, Index run, Index batch, Index row, Index column, T sum) {
  if (job->finishes) finish(job, batch, row, column, sum);
  else job->partials[((run * job->batches + batch) * job->rows + row) * job->columns + column] = sum;
}

// mend is for a finished result that is not finite. The zeros of the border may have met an infinity that has no part in it,
// or one of Winograd's transforms may have overflowed. So it takes the definition, in float64 since that is one long chain.
DEVICE void mend(const Job *job, Index batch, Index row, Index column) {
#if HAS_BORDER
  const Row r = row_of(job, batch, row);
  const Column c = column_of(job, batch, column);
  double sum = 0;
  for (Index k = 0; k < job->depth; k++) {
    const Level level = level_of(job, whole_depth(job), k);
    if (has_term(job, r, level)) sum += (double)left_factor(job, r, level) * right_factor(job, c, level);
  }
  finish(job, batch, row, column, (T)sum);
#endif
}

DEVICE bool needs_mending(T sum) { return HAS_BORDER && sum != sum; }

// direct has a thread for each sum. It suits products that would not fill a tile.
KERNEL direct() {
  const Index column = POSITION % job->columns, batch = POSITION / job->columns % job->batches;
  const Index rest = POSITION / job->columns / job->batches, row = rest % job->rows, index = rest / job->rows;
  if (index >= job->run_count) return;
  const Run run = run_at(job, index);
  const Row r = row_of(job, batch, row);
  const Column c = column_of(job, batch, column);
  T sum = 0;
  for (Index k = 0; k < run.count; k++) {
    const Level level = level_of(job, run, k);
    sum = MULTIPLY_ADD(has_term(job, r, level) ? left_factor(job, r, level) : 0, right_factor(job, c, level), sum);
  }
  store(job, index, batch, row, column, accumulated(job, batch, row, column, sum));
  if (job->finishes && needs_mending(sum)) mend(job, batch, row, column);
}

// tiled has a group for each tile of each run. Neighbouring threads fetch what lies side by side in a factor, which is
// either along its depth or across it. They fetch the next slice while they multiply the last.
KERNEL tiled(bool left_along_depth, bool right_along_depth) {
  SHARED T lefts[SPAN * PITCH(ROWS)];
  SHARED T rights[SPAN * PITCH(COLUMNS)];
  const Index across = ceil_div(job->columns, SPAN * COLUMNS), down = ceil_div(job->rows, SPAN * ROWS);
  const Index left = GROUP % across * SPAN * COLUMNS, top = GROUP / across % down * SPAN * ROWS;
  const Index batch = GROUP / across / down % job->batches, index = GROUP / across / down / job->batches;
  const Run run = run_at(job, index);
  const Index depth = (Index)run.count;

  // Past the edges of the result a thread fetches the last row or column again, for sums that are never stored.
  const int left_level = left_along_depth ? ACROSS : DOWN, left_lane = left_along_depth ? DOWN : ACROSS;
  const int right_level = right_along_depth ? ACROSS : DOWN, right_lane = right_along_depth ? DOWN : ACROSS;
  Row rows[ROWS];
  Column columns[COLUMNS];
  EACH(i, ROWS) rows[i] = row_of(job, batch, lesser(top + left_lane + i * SPAN, job->rows - 1));
  EACH(j, COLUMNS) columns[j] = column_of(job, batch, lesser(left + right_lane + j * SPAN, job->columns - 1));

  T sums[ROWS][COLUMNS], next_lefts[ROWS], next_rights[COLUMNS];
  EACH(i, ROWS) EACH(j, COLUMNS) sums[i][j] = 0;
  ROUNDS(front, depth + SPAN, SPAN) {
    const Level for_left = level_of(job, run, front + left_level), for_right = level_of(job, run, front + right_level);
    EACH(i, ROWS) {
      next_lefts[i] = front + left_level < depth && has_term(job, rows[i], for_left) ? left_factor(job, rows[i], for_left) : 0;
    }
    EACH(j, COLUMNS) next_rights[j] = front + right_level < depth ? right_factor(job, columns[j], for_right) : PADDING;
    if (front > 0) MULTIPLY_SLICE(sums, lefts, ROWS, rights, COLUMNS)
    SYNC();
    EACH(i, ROWS) lefts[left_level * PITCH(ROWS) + left_lane + i * SPAN] = next_lefts[i];
    EACH(j, COLUMNS) rights[right_level * PITCH(COLUMNS) + right_lane + j * SPAN] = next_rights[j];
    SYNC();
  }

  // These loads go before all stores, or each would wait for the last.
  EACH(i, ROWS) EACH(j, COLUMNS) {
    const Index row = top + owned(DOWN, i, ROWS), column = left + owned(ACROSS, j, COLUMNS);
    if (row < job->rows && column < job->columns) sums[i][j] = accumulated(job, batch, row, column, sums[i][j]);
  }
  ulong flawed = 0;
  EACH(i, ROWS) EACH(j, COLUMNS) {
    const Index row = top + owned(DOWN, i, ROWS), column = left + owned(ACROSS, j, COLUMNS);
    if (row < job->rows && column < job->columns) {
      store(job, index, batch, row, column, sums[i][j]);
      flawed |= (ulong)needs_mending(sums[i][j]) << (i * COLUMNS + j);
    }
  }
  for (int i = 0; job->finishes && flawed; i++, flawed >>= 1) {
    if (flawed & 1) mend(job, batch, top + owned(DOWN, i / COLUMNS, ROWS), left + owned(ACROSS, i % COLUMNS, COLUMNS));
  }
}

// merge adds the sums of some runs to so many that earlier launches have left before them in partials. It leaves there those
// that have yet to meet their neighbour in the tree.
KERNEL merge(int held) {
  const Index each = job->batches * job->rows * job->columns;
  if (POSITION >= each) return;
  GLOBAL T *partials = job->partials + POSITION;
  const Index first = held;
  T sums[TREE_HEIGHT];
  for (int i = 0; i < held; i++) sums[i] = partials[i * each];
  for (Index index = 0; index < job->run_count; index++) {
    T sum = partials[(first + index) * each];
    for (long merges = job->runs[index].merges; merges > 0; merges--) sum = OP(Add)(sums[--held], sum);
    sums[held++] = sum;
  }
  if (!job->finishes) {
    for (int i = 0; i < held; i++) partials[i * each] = sums[i];
    return;
  }
  const Index column = POSITION % job->columns, row = POSITION / job->columns % job->rows, batch = POSITION / job->columns / job->rows;
  finish(job, batch, row, column, accumulated(job, batch, row, column, sums[0]));
  if (needs_mending(sums[0])) mend(job, batch, row, column);
}

// mend_all mends the results that another kernel has left as NaN.
KERNEL mend_all() {
  const Index column = POSITION % job->columns, row = POSITION / job->columns % job->rows, batch = POSITION / job->columns / job->rows;
  if (batch < job->batches && needs_mending(job->out[place_of(job, batch, row, column)])) mend(job, batch, row, column);
}
