#include "convert.h"

// key_of returns a number that compares as an element does, with NaN as the largest and one key for both zeros.
DEVICE ulong key_of(const GLOBAL char *x, int dtype, Index i) {
  const ulong bits = load_bits(x, size_of(dtype), i), sign = 1ul << 63;
  if (dtype < FLOAT16) return dtype <= INT64 ? (ulong)integer_of(dtype, bits) + sign : bits;
  const double value = real_of(dtype, bits);
  if (value != value) return 0xfff8ul << 48;
  return value < 0 ? sign - double_bits(-value) : sign + double_bits(fabs(value));
}

// sort_keys lays the lines of x, which is [outer, length, inner], one after another.
KERNEL sort_keys(ulong *keys, const char *x, int dtype, Index count, Index length, Index inner, bool descending) {
  if (POSITION >= count) return;
  const Index line = POSITION / length;
  const ulong key = key_of(x, dtype, (line / inner * length + POSITION % length) * inner + line % inner);
  keys[POSITION] = descending ? ~key : key;
}

// The sort is a stable merge sort of each line, in which every key finds its own place. So it needs no atomics.

// sort_runs sorts short runs by counting, and gives each key its position in the line.
KERNEL sort_runs(ulong *sorted, long *positions, const ulong *keys, Index count, Index length, Index run) {
  if (POSITION >= count) return;
  const Index position = POSITION % length, start = POSITION - position % run;
  const Index stop = lesser(start + run, POSITION - position + length);
  const ulong key = keys[POSITION];
  Index place = start;
  for (Index i = start; i < stop; i++) place += keys[i] < key || (keys[i] == key && i < POSITION);
  sorted[place] = key;
  positions[place] = position;
}

// merge_runs joins neighbouring runs that are sorted. Of equal keys, those of the left one come first.
KERNEL merge_runs(ulong *merged, long *merged_positions, const ulong *keys, const long *positions, Index count,
                  Index length, Index run) {
  if (POSITION >= count) return;
  const Index position = POSITION % length, line = POSITION - position;
  const bool is_right = position / run & 1;
  const Index other = lesser((position / run ^ 1) * run, length);
  const ulong key = keys[POSITION];
  Index low = other, high = lesser(other + run, length);
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    if (is_right ? keys[line + middle] <= key : keys[line + middle] < key) low = middle + 1;
    else high = middle;
  }
  const Index place = POSITION - (is_right ? run : 0) + low - other;
  merged[place] = key;
  merged_positions[place] = positions[POSITION];
}

// first_largest has a team of threads for each line, and as many teams in a group as fit.
KERNEL first_largest(long *out, const char *x, int dtype, Index lines, Index length, Index inner, int team) {
  SHARED ulong keys[THREADS];
  SHARED Index positions[THREADS];
  const Index line = POSITION / team, start = line / inner * length * inner + line % inner;
  ulong largest = 0;
  Index best = THREAD % team;
  for (Index i = best; line < lines && i < length; i += team) {
    const ulong key = key_of(x, dtype, start + i * inner);
    if (key > largest) largest = key, best = i;
  }
  keys[THREAD] = largest;
  positions[THREAD] = best;
  SYNC();
  if (THREAD % team || line >= lines) return;
  for (int i = THREAD + 1; i < THREAD + team; i++) {
    if (keys[i] > largest || (keys[i] == largest && positions[i] < best)) largest = keys[i], best = positions[i];
  }
  out[line] = best;
}
