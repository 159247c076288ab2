// A group of SPAN x SPAN threads computes a tile of a product, and each thread keeps a few rows and columns of it in
// registers. The factors pass through local memory SPAN levels at a time. Each sum is one chain in order of depth.
//
// Where the depth ends within a slice, the left factor is padded with 0 and the right one with -0. Their product, -0, is
// the one number that changes no sum.
#define PADDING ((T)-0.0f)

#define DOWN (THREAD / SPAN)
#define ACROSS (THREAD % SPAN)

// PITCH is the length of a level of a slice, for so many rows or columns a thread. It spreads the levels over the banks.
#define PITCH(count) (SPAN * (count) + 4)

// owned returns the ith of a thread's rows or columns. They come in fours, which it loads as one vector.
DEVICE int owned(int thread, int i, int count) { return count % 4 ? thread * count + i : i / 4 * 4 * SPAN + thread * 4 + i % 4; }

// MULTIPLY_SLICE adds the product of a slice of each factor to a thread's sums.
#define MULTIPLY_SLICE(sums, left, rows, right, columns)                                     \
  EACH(level, SPAN) {                                                                        \
    T from_left[rows], from_right[columns];                                                  \
    EACH(i, rows) from_left[i] = (left)[level * PITCH(rows) + owned(DOWN, i, rows)];         \
    EACH(j, columns) from_right[j] = (right)[level * PITCH(columns) + owned(ACROSS, j, columns)]; \
    EACH(i, rows) EACH(j, columns) sums[i][j] = fma(from_left[i], from_right[j], sums[i][j]); \
  }
