#include "product.h"
#include "rows.h"

// See kernel/norm.go. A Measure is all that it takes to normalize the elements of one row.
typedef struct { T unit, mean, lost_mean, inverse; } Measure;

DEVICE T centered(Measure m, T x) { return (m.unit == 1 ? x : x / m.unit) - m.mean - m.lost_mean; }
DEVICE T normalized(Measure m, T x) { return centered(m, x) * m.inverse; }

// unit_of is for the rare row whose squares leave the range, so each thread may as well read all of it.
DEVICE double unit_of(const GLOBAL T *row, Index width, double epsilon) {
  double largest = sqrt(epsilon);
  for (Index i = 0; i < width; i++) {
    if (!isfinite(row[i])) return 1;
    largest = fmax(largest, fabs((double)row[i]));
  }
  if (largest == 0) return 1;
  if (largest < 0x1p-1022) return bits_double(1ul << (63 - leading_zeros(double_bits(largest))));
  return bits_double(double_bits(largest) >> 52 << 52);
}

// measure returns what the row is divided by. It takes a sum in each round: the two means if it centers, and then the
// squares. If those are not safe, it takes them all again in another unit.
DEVICE double measure(Measure *m, const GLOBAL T *row, Index width, double epsilon, bool centers, TERMS T *terms) {
  double unit = 1, square = 0;
  m->unit = 1, m->mean = 0, m->lost_mean = 0;
  for (int round = centers ? 0 : 2, rounds = 3; round < rounds; round++) {
    const int kind = round % 3;
    TOGETHER(i, width) terms[i] = kind < 2 ? centered(*m, row[i]) : centered(*m, row[i]) * centered(*m, row[i]);
    const double mean = (double)sum_terms(terms, width) / width;
    if (kind == 0) m->mean = (T)mean;
    if (kind == 1) m->lost_mean = (T)mean;
    if (round == 5 && mean == 0) unit = 1;
    square = mean + epsilon / unit / unit;
    if (round == 2 && !(square > 0x1p-80 && isfinite(square))) {
      unit = unit_of(row, width, epsilon);
      m->unit = (T)unit, m->mean = 0, m->lost_mean = 0;
      round = centers ? 2 : 4, rounds = 6;
    }
  }
  m->inverse = (T)(1 / sqrt(square));
  return sqrt(square) * unit;
}

KERNEL row_norm(T *out, const T *x, const T *weight, const T *bias, Index width, double epsilon, bool centers) {
  x += GROUP * width;
  out += GROUP * width;
  DECLARE_TERMS(terms, out);
  Measure m;
  measure(&m, x, width, epsilon, centers, terms);
  TOGETHER(i, width) {
    const T scaled = normalized(m, x[i]) * weight[i];
    out[i] = centers ? scaled + bias[i] : scaled;
  }
}

// row_norm_gradient gives that of x, and leaves each row's measure for that of the weight.
KERNEL row_norm_gradient(T *out, Measure *measures, const T *outer, const T *x, const T *weight, Index width,
                         double epsilon, bool centers) {
  x += GROUP * width;
  out += GROUP * width;
  outer += GROUP * width;
  DECLARE_TERMS(terms, out);
  Measure m;
  const T deviation = (T)measure(&m, x, width, epsilon, centers, terms);
  if (THREAD == 0) measures[GROUP] = m;
  T along = 0, mean = 0;
  ROUNDS(round, 1 + centers, 1) {
    TOGETHER(i, width) terms[i] = round == 0 ? outer[i] * normalized(m, x[i]) * weight[i] : outer[i] * weight[i];
    const T average = (T)((double)sum_terms(terms, width) / width);
    if (round == 0) along = average;
    else mean = average;
  }
  TOGETHER(i, width) out[i] = (outer[i] * weight[i] - mean - normalized(m, x[i]) * along) / deviation;
}

// row_norm_sums gives the weight's gradient over each of some runs of rows.
KERNEL row_norm_sums(T *partials, const Run *runs, Index count, const Measure *measures, const T *outer, const T *x,
                     Index width) {
  if (POSITION >= count * width) return;
  const Run run = runs[POSITION / width];
  T sum = 0;
  for (Index row = (Index)run.first; row < run.first + run.count; row++) {
    const Index i = row * width + POSITION % width;
    sum += outer[i] * normalized(measures[row], x[i]);
  }
  partials[POSITION] = sum;
}
