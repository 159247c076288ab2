#include "convert.h"

// elementwise runs any one op on operands that broadcast. Memory bounds its speed, so choosing the op at run time costs
// little, and an eager program compiles one kernel for each type. CASES has the ops that take the type.
KERNEL elementwise(int op, char *out, const char *first, const char *second, const char *third, Index length, int rank,
                   Index shape[AXES], Index first_strides[AXES], Index second_strides[AXES], Index third_strides[AXES]) {
  const Index i = POSITION;
  if (i >= length) return;
  const Index in_first = offset_of(i, rank, shape, first_strides), in_second = offset_of(i, rank, shape, second_strides);
  const Index in_third = offset_of(i, rank, shape, third_strides);
#define OPERAND(type, name) ((const GLOBAL type *)name)[in_##name]
#define RESULT(type) ((GLOBAL type *)out)[i]
  switch (op) { CASES }
}

// chain runs several ops of one length. ARRAYS are its further parameters, and LINKS computes element i.
KERNEL chain(Index length, Index period, ARRAYS) {
  const Index i = POSITION;
  if (i >= length) return;
  LINKS
}

KERNEL cast(char *out, const char *x, int to, int from, Index length) {
  if (POSITION < length) store_bits(out, size_of(to), POSITION, converted(to, from, load_bits(x, size_of(from), POSITION)));
}

// rotate has a thread for each pair. The walk is that of the rows of x, through the angles.
KERNEL rotate(T *out, const T *x, const T *cosines, const T *sines, Index length, Index pairs, int rank, Index shape[AXES],
              Index strides[AXES]) {
  const Index row = POSITION / pairs, pair = POSITION % pairs;
  if (row >= length) return;
  const Index angle = offset_of(row, rank, shape, strides) + pair, left = 2 * row * pairs + pair;
  const T a = x[left], b = x[left + pairs], cosine = cosines[angle], sine = sines[angle];
  out[left] = a * cosine - b * sine;
  out[left + pairs] = b * cosine + a * sine;
}
