#include "tile.h"

// See kernel/attention.go, whose blocks of queries and of keys these kernels keep, since sums are cut between them. No score
// leaves local memory. A group owns SPAN * OWN queries or keys, and meets SPAN * OTHER of the other kind at a time. It
// computes SPAN * COLUMNS elements of their vectors, so wider heads take several groups.
//
// A head is a key head, counted through all examples. Its queries are counted by position, and then among those that share it.
PARAMETERS(const T *q, const T *k, const T *v, Index queries, Index keys, Index heads, Index key_heads, Index size,
           Index value_size, T scale, bool causal, const char *mask, bool mask_adds, Index mask_strides[4], bool drops,
           const ulong *seeds, Index seed_strides[3], long threshold, T survivor, long *visible);

#define HIDDEN ((T)-INFINITE)

DEVICE Index sharing(const Job *job) { return job->heads / job->key_heads; }
DEVICE Index query_count(const Job *job) { return job->queries * sharing(job); }
DEVICE Index block_count(const Job *job) { return ceil_div(query_count(job), BLOCK_QUERIES); }

// A Query past the last has a place of -1, and is otherwise like the last.
typedef struct { Index place, position, mask_row, seed; } Query;

DEVICE Query query_at(const Job *job, Index head, Index index) {
  const Index i = lesser(index, query_count(job) - 1), position = i / sharing(job);
  const Index example = head / job->key_heads, own_head = head % job->key_heads * sharing(job) + i % sharing(job);
  const Query query = {
      i == index ? (example * job->queries + position) * job->heads + own_head : -1, position,
      example * job->mask_strides[0] + own_head * job->mask_strides[1] + position * job->mask_strides[2],
      example * job->seed_strides[0] + position * job->seed_strides[1] + own_head * job->seed_strides[2]};
  return query;
}

DEVICE Index key_place(const Job *job, Index head, Index key) {
  return (head / job->key_heads * job->keys + key) * job->key_heads + head % job->key_heads;
}

DEVICE T mask_term(const Job *job, Query query, Index key) {
  const Index i = query.mask_row + key * job->mask_strides[3];
  if (job->mask_adds) return ((const GLOBAL T *)job->mask)[i];
  return job->mask[i] ? 0 : HIDDEN;
}

DEVICE T masked(const Job *job, Query query, Index key, T score) {
  const T term = mask_term(job, query, key);
  return term == HIDDEN || (job->causal && key > query.position) ? HIDDEN : term == 0 ? score : score + term;
}

DEVICE ulong squares_round(ulong x, ulong term) {
  x = x * x + term;
  return x << 32 | x >> 32;
}

// dropout_factor draws as kernel/attention_mask.go does.
DEVICE T dropout_factor(const Job *job, Query query, Index key) {
  const ulong y = (job->seeds[query.seed] + key) * SQUARES_KEY, z = y + SQUARES_KEY;
  const ulong x = squares_round(squares_round(squares_round(y, y), z), y);
  return (long)((x * x + z) >> 32) >= job->threshold ? job->survivor : 0;
}

// Vectors are those of some keys or queries of a head, from first on. Those of keys end at stop. Those of queries are
// multiplied by the scale or, if they have totals, divided by those.
typedef struct {
  const GLOBAL T *data;
  const GLOBAL T *totals;
  bool of_queries, has_totals;
  Index head, first, stop, size;
} Vectors;

DEVICE Vectors key_vectors(const GLOBAL T *data, Index size, Index head, Index first, Index stop) {
  const Vectors all = {data, data, false, false, head, first, stop, size};
  return all;
}

DEVICE Vectors query_vectors(const Job *job, Index head, Index first) {
  const Vectors all = {job->q, job->q, true, false, head, first, query_count(job), job->size};
  return all;
}

DEVICE Vectors outer_vectors(const Job *job, const GLOBAL T *outer, const GLOBAL T *totals, Index head, Index first) {
  const Vectors all = {outer, totals, true, true, head, first, query_count(job), job->value_size};
  return all;
}

// A Vector past the last has an offset of -1.
typedef struct { Index offset; T factor; } Vector;

DEVICE Vector vector_at(const Job *job, Vectors all, Index i) {
  Vector one = {-1, 1};
  if (all.first + i >= all.stop) return one;
  const Index place = all.of_queries ? query_at(job, all.head, all.first + i).place : key_place(job, all.head, all.first + i);
  one.offset = place * all.size;
  if (all.of_queries) one.factor = all.has_totals ? 1 / all.totals[place] : job->scale;
  return one;
}

DEVICE T element_of(Vectors all, Vector one, Index i, T padding) {
  return one.offset >= 0 && i < all.size ? all.data[one.offset + i] * one.factor : padding;
}

// A group has a block of weights, with a level for each of the others, and memory for slices of vectors.
#define BLOCK_LENGTH (SPAN * OTHER * PITCH(OWN))
#define SLICES_LENGTH (SPAN * (PITCH(OWN) + PITCH(OTHER) > PITCH(COLUMNS) ? PITCH(OWN) + PITCH(OTHER) : PITCH(COLUMNS)))

// pair sets a thread's sums to the products of its own vectors with the others.
DEVICE void pair(const Job *job, T sums[OWN][OTHER], Vectors own, Vectors others, LOCAL T *slices) {
  LOCAL T *rights = slices + SPAN * PITCH(OWN);
  Vector own_rows[OWN], other_rows[OTHER];
  EACH(i, OWN) own_rows[i] = vector_at(job, own, DOWN + i * SPAN);
  EACH(j, OTHER) other_rows[j] = vector_at(job, others, DOWN + j * SPAN);
  EACH(i, OWN) EACH(j, OTHER) sums[i][j] = 0;
  ROUNDS(front, own.size, SPAN) {
    EACH(i, OWN) slices[ACROSS * PITCH(OWN) + DOWN + i * SPAN] = element_of(own, own_rows[i], front + ACROSS, 0);
    EACH(j, OTHER) rights[ACROSS * PITCH(OTHER) + DOWN + j * SPAN] = element_of(others, other_rows[j], front + ACROSS, PADDING);
    SYNC();
    MULTIPLY_SLICE(sums, slices, OWN, rights, OTHER)
    SYNC();
  }
}

// weight_at returns the place in a block of one of the weights that a thread has from pair.
DEVICE int weight_at(int i, int j) { return owned(ACROSS, j, OTHER) * PITCH(OWN) + owned(DOWN, i, OWN); }

// mix_vectors sets a thread's sums to the other vectors, from some element on, weighted by a block that is 0 past the last of them.
DEVICE void mix_vectors(const Job *job, T sums[OWN][COLUMNS], LOCAL T *block, Vectors others, Index left, LOCAL T *slices) {
  EACH(i, OWN) EACH(j, COLUMNS) sums[i][j] = 0;
  const Index count = lesser(SPAN * OTHER, others.stop - others.first);
  ROUNDS(front, count, SPAN) {
    const Vector one = vector_at(job, others, front + DOWN);
    EACH(j, COLUMNS) slices[DOWN * PITCH(COLUMNS) + ACROSS + j * SPAN] = element_of(others, one, left + ACROSS + j * SPAN, PADDING);
    SYNC();
    MULTIPLY_SLICE(sums, block + front * PITCH(OWN), OWN, slices, COLUMNS)
    SYNC();
  }
}
