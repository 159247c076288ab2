// A kernel on rows has a group for each. Every thread of the group must call these, and all get the same result.

// The terms of a sum lie in local memory if they fit its CAPACITY, and else in a spare row.
#if CAPACITY
#define TERMS LOCAL
#define DECLARE_TERMS(name, spare) SHARED T name[CAPACITY]
#else
#define TERMS GLOBAL
#define DECLARE_TERMS(name, spare) GLOBAL T *name = spare
#endif

// STREAM is TOGETHER for a statement that stores what it computes from a loaded value. A compiler would keep each load behind
// the last store, which is slow for a long row.
#define AT_ONCE (CAPACITY ? 1 : AHEAD)
#define STREAM(i, count, value, load, statement)                       \
  for (Index base = THREAD; base < (count); base += AT_ONCE * THREADS) { \
    T loaded[AT_ONCE];                                                 \
    EACH(n, AT_ONCE) {                                                 \
      const Index i = base + n * THREADS;                              \
      loaded[n] = i < (count) ? (load) : 0;                            \
    }                                                                  \
    EACH(n, AT_ONCE) {                                                 \
      const Index i = base + n * THREADS;                              \
      const T value = loaded[n];                                       \
      if (i < (count)) statement;                                      \
    }                                                                  \
  }

// sum_terms adds as fold does in kernel/rows.go, and overwrites the terms.
DEVICE T sum_terms(TERMS T *terms, Index count) {
  SYNC();
  for (; count > 8; count /= 2) {
    STREAM(i, count / 2, sum, terms[i] + terms[i + count / 2], terms[i] = i == 0 && count % 2 ? sum + terms[count - 1] : sum)
    SYNC();
  }
  T sum = terms[0];
  for (Index i = 1; i < count; i++) sum += terms[i];
  SYNC();
  return sum;
}

// largest_in passes over NaNs, which reach a softmax's sum by themselves. It needs local memory for each thread.
DEVICE T largest_in(const GLOBAL T *row, Index width, LOCAL T *each) {
  T largest = -INFINITE;
  TOGETHER(i, width) largest = OP(larger)(largest, row[i]);
  each[THREAD] = largest;
  SYNC();
  for (int i = THREAD + 16; THREAD < 16 && i < THREADS; i += 16) largest = OP(larger)(largest, each[i]);
  if (THREAD < 16) each[THREAD] = largest;
  SYNC();
  EACH(i, 16) largest = OP(larger)(largest, each[i]);
  SYNC();
  return largest + 0;  // so that all threads have the same zero
}

// certain_class returns the class whose logit is infinite while all others are less, or -1 if there is none.
DEVICE Index certain_class(const GLOBAL T *row, Index width, T largest) {
  Index certain = -1;
  for (Index i = 0; largest == INFINITE && i < width; i++) {
    if (row[i] != row[i] || (row[i] == largest && certain >= 0)) return -1;
    if (row[i] == largest) certain = i;
  }
  return certain;
}
