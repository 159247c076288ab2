#include "attention.h"

// visible_keys has a group for each block of queries. It finds the shortest run of keys outside which all are hidden from them.
KERNEL visible_keys() {
  SHARED Index starts[BLOCK_QUERIES];
  SHARED Index stops[BLOCK_QUERIES];
  const Index head = GROUP / block_count(job), first = GROUP % block_count(job) * BLOCK_QUERIES;
  const Query query = query_at(job, head, first + THREAD);
  const Index end = job->causal ? lesser(job->keys, query_at(job, head, first + BLOCK_QUERIES - 1).position + 1) : job->keys;
  Index start = 0, stop = end;
  while (start < end && mask_term(job, query, start) == HIDDEN) start++;
  while (stop > start && mask_term(job, query, stop - 1) == HIDDEN) stop--;
  starts[THREAD] = start;
  stops[THREAD] = start < end ? stop : 0;
  SYNC();
  if (THREAD > 0) return;
  stop = stops[0];
  for (int i = 1; i < BLOCK_QUERIES; i++) start = lesser(start, starts[i]), stop = greater(stop, stops[i]);
  job->visible[2 * GROUP] = start;
  job->visible[2 * GROUP + 1] = stop;
}

// A Part is the queries of one group, the elements that it computes of them, and the keys that they see.
typedef struct { Index head, first, left, start, stop; } Part;

// part_of has the last queries go first, since under a causal mask they have the most keys.
DEVICE Part part_of(const Job *job, Index size) {
  const Index across = ceil_div(size, SPAN * COLUMNS), down = ceil_div(query_count(job), SPAN * OWN);
  const Index head = GROUP / across / down, first = (down - 1 - GROUP / across % down) * SPAN * OWN;
  const GLOBAL long *visible = job->visible + 2 * (head * block_count(job) + first / BLOCK_QUERIES);
  const Part part = {head, first, GROUP % across * SPAN * COLUMNS, (Index)visible[0], (Index)visible[1]};
  return part;
}

KERNEL attend(T *out, T *largest_out, T *total_out) {
  SHARED T block[BLOCK_LENGTH];
  SHARED T slices[SLICES_LENGTH];
  SHARED T maxima[SPAN * OWN];
  SHARED T factors[SPAN * OWN];
  const Part part = part_of(job, job->value_size);
  Query queries[OWN];
  T mixed[OWN][COLUMNS];
  EACH(i, OWN) queries[i] = query_at(job, part.head, part.first + owned(DOWN, i, OWN));
  EACH(i, OWN) EACH(j, COLUMNS) mixed[i][j] = 0;
  const bool keeps_totals = THREAD < SPAN * OWN;  // of the query that has its number
  T largest = LOWEST, total = 0;

  for (Index first = part.start; first < part.stop; first += BLOCK_KEYS) {
    const Index count = lesser(BLOCK_KEYS, part.stop - first);
    T scores[OWN][OTHER], sums[OWN][COLUMNS];
    pair(job, scores, query_vectors(job, part.head, part.first), key_vectors(job->k, job->size, part.head, first, part.stop), slices);
    EACH(i, OWN) EACH(j, OTHER) {
      const Index key = first + owned(ACROSS, j, OTHER);
      block[weight_at(i, j)] = key < part.stop ? masked(job, queries[i], key, scores[i][j]) : 0;
    }
    SYNC();
    if (keeps_totals) {
      const T before = largest;
      for (Index key = 0; key < count; key++) largest = OP(larger)(largest, block[key * PITCH(OWN) + THREAD]);
      maxima[THREAD] = largest;
      factors[THREAD] = OP(expBelow)(before, largest);
    }
    SYNC();
    EACH(i, OWN) EACH(j, OTHER) {
      const int at = weight_at(i, j);
      if (owned(ACROSS, j, OTHER) < count) block[at] = OP(expBelow)(block[at], maxima[owned(DOWN, i, OWN)]);
    }
    SYNC();
    if (keeps_totals) {
      T sum = block[THREAD];
      for (Index key = 1; key < count; key++) sum += block[key * PITCH(OWN) + THREAD];
      total = total * factors[THREAD] + sum;
    }
    SYNC();
    if (job->drops) {
      EACH(i, OWN) EACH(j, OTHER) block[weight_at(i, j)] *= dropout_factor(job, queries[i], first + owned(ACROSS, j, OTHER));
    }
    mix_vectors(job, sums, block, key_vectors(job->v, job->value_size, part.head, first, part.stop), part.left, slices);
    EACH(i, OWN) EACH(j, COLUMNS) mixed[i][j] = mixed[i][j] * factors[owned(DOWN, i, OWN)] + sums[i][j];
  }

  SYNC();
  if (keeps_totals) {
    factors[THREAD] = total = OP(larger)(total, 1);
    const Index place = query_at(job, part.head, part.first + THREAD).place;
    if (place >= 0 && part.left == 0) largest_out[place] = total != total ? total : largest, total_out[place] = total;
  }
  SYNC();
  EACH(i, OWN) EACH(j, COLUMNS) {
    const Index column = part.left + owned(ACROSS, j, COLUMNS);
    if (queries[i].place >= 0 && column < job->value_size) {
      out[queries[i].place * job->value_size + column] = mixed[i][j] / factors[owned(DOWN, i, OWN)];
    }
  }
}

// On the way back, each block of scores is computed twice: for the queries' gradient, and for those of the keys and values.
// So every sum has one owner, and there are no atomics. See kernel/attention_gradient.go.

// A Weight is the exponential of a score after the dropout, and the gradient of that score.
typedef struct { T kept, of_score; } Weight;

DEVICE Weight weigh(const Job *job, Query query, Index key, T score, T of_weight, T largest, T bias) {
  const T exponential = OP(expBelow)(masked(job, query, key, score), largest);
  const T factor = job->drops ? dropout_factor(job, query, key) : 1;
  const Weight w = {exponential * factor, (of_weight * factor + bias) * exponential};
  return w;
}

KERNEL queries_gradient(T *out, const T *outer, const T *largest, const T *totals, const T *baseline) {
  SHARED T block[BLOCK_LENGTH];
  SHARED T slices[SLICES_LENGTH];
  const Part part = part_of(job, job->size);
  T gradient[OWN][COLUMNS];
  EACH(i, OWN) EACH(j, COLUMNS) gradient[i][j] = 0;
  for (Index first = part.start; first < part.stop; first += BLOCK_KEYS) {
    const Vectors keys = key_vectors(job->k, job->size, part.head, first, part.stop);
    const Vectors values = key_vectors(job->v, job->value_size, part.head, first, part.stop);
    T scores[OWN][OTHER], of_weights[OWN][OTHER], sums[OWN][COLUMNS];
    pair(job, scores, query_vectors(job, part.head, part.first), keys, slices);
    pair(job, of_weights, outer_vectors(job, outer, totals, part.head, part.first), values, slices);
    EACH(i, OWN) {
      const Query query = query_at(job, part.head, part.first + owned(DOWN, i, OWN));
      const Index place = greater(query.place, 0);
      const T bias = -baseline[place] / totals[place];
      EACH(j, OTHER) {
        const Index key = first + owned(ACROSS, j, OTHER);
        block[weight_at(i, j)] = key < part.stop ? weigh(job, query, key, scores[i][j], of_weights[i][j], largest[place], bias).of_score : 0;
      }
    }
    mix_vectors(job, sums, block, keys, part.left, slices);
    EACH(i, OWN) EACH(j, COLUMNS) gradient[i][j] += sums[i][j];
  }
  EACH(i, OWN) {
    const Index place = query_at(job, part.head, part.first + owned(DOWN, i, OWN)).place;
    EACH(j, COLUMNS) {
      const Index column = part.left + owned(ACROSS, j, COLUMNS);
      if (place >= 0 && column < job->size) out[place * job->size + column] = gradient[i][j] * job->scale;
    }
  }
}

// keys_gradient sums over every so many blocks of queries, for each of so many shares. Its results have a first axis for those.
KERNEL keys_gradient(T *of_keys, T *of_values, const T *outer, const T *largest, const T *totals, const T *baseline,
                     Index examples, Index shares) {
  SHARED T block[BLOCK_LENGTH];
  SHARED T slices[SLICES_LENGTH];
  const Index across = ceil_div(greater(job->size, job->value_size), SPAN * COLUMNS), down = ceil_div(job->keys, SPAN * OWN);
  const Index left = GROUP % across * SPAN * COLUMNS, first = GROUP / across % down * SPAN * OWN;
  const Index share = GROUP / across / down % shares, head = GROUP / across / down / shares;
  const GLOBAL long *visible = job->visible + 2 * head * block_count(job);
  T key_sums[OWN][COLUMNS], value_sums[OWN][COLUMNS];
  EACH(i, OWN) EACH(j, COLUMNS) key_sums[i][j] = value_sums[i][j] = 0;

#define SEES(index) (visible[2 * (index)] < first + SPAN * OWN && first < visible[2 * (index) + 1])
  Index index = share;
  while (index < block_count(job) && !SEES(index)) index += shares;
  while (index < block_count(job)) {
    const Vectors queries = query_vectors(job, head, index * BLOCK_QUERIES);
    const Vectors outers = outer_vectors(job, outer, totals, head, index * BLOCK_QUERIES);
    T scores[OWN][OTHER], of_weights[OWN][OTHER], sums[OWN][COLUMNS];
    pair(job, scores, key_vectors(job->k, job->size, head, first, job->keys), queries, slices);
    pair(job, of_weights, key_vectors(job->v, job->value_size, head, first, job->keys), outers, slices);
    EACH(j, OTHER) {
      const Query query = query_at(job, head, queries.first + owned(ACROSS, j, OTHER));
      const Index place = greater(query.place, 0);
      const T bias = -baseline[place] / totals[place];
      EACH(i, OWN) {
        const Index key = lesser(first + owned(DOWN, i, OWN), job->keys - 1);
        const Weight w = weigh(job, query, key, scores[i][j], of_weights[i][j], largest[place], bias);
        block[weight_at(i, j)] = query.place < 0 ? 0 : w.kept;
        scores[i][j] = query.place < 0 ? 0 : w.of_score;
      }
    }
    const Index start = (Index)visible[2 * index] - first, stop = (Index)visible[2 * index + 1] - first;
#define ADD_IF_SEEN(total) \
  EACH(i, OWN) EACH(j, COLUMNS) if (start <= owned(DOWN, i, OWN) && owned(DOWN, i, OWN) < stop) total[i][j] += sums[i][j]
    mix_vectors(job, sums, block, outers, left, slices);
    ADD_IF_SEEN(value_sums);
    EACH(i, OWN) EACH(j, OTHER) block[weight_at(i, j)] = scores[i][j];
    mix_vectors(job, sums, block, queries, left, slices);
    ADD_IF_SEEN(key_sums);
    do index += shares;
    while (index < block_count(job) && !SEES(index));
  }

  EACH(i, OWN) EACH(j, COLUMNS) {
    const Index key = first + owned(DOWN, i, OWN), column = left + owned(ACROSS, j, COLUMNS);
    const Index place = share * examples * job->keys * job->key_heads + key_place(job, head, key);
    if (key < job->keys && column < job->size) of_keys[place * job->size + column] = key_sums[i][j];
    if (key < job->keys && column < job->value_size) of_values[place * job->value_size + column] = value_sums[i][j];
  }
}
