// report keeps the first failure of a lane: the number of its check, and then the position and the value at fault.
DEVICE void report(GLOBAL long *status, int check, Index position, long value) {
  if (compare_and_swap((GLOBAL int *)status, 0, check) == 0) {
    status[1] = position;
    status[2] = value;
  }
}

// check_integers reports an element that is 0 if zeros are forbidden, and otherwise one that does not lie from 0 up to limit.
KERNEL check_integers(long *status, int check, const char *x, int dtype, Index length, bool forbids_zeros, long limit) {
  if (POSITION >= length) return;
  const long value = load_integer(x, dtype, POSITION);
  if (forbids_zeros ? value == 0 : value < 0 || value >= limit) report(status, check, POSITION, value);
}

// check_finite clears a flag if an element is NaN or infinite. All threads that write to it write the same.
KERNEL check_finite(uchar *finite, const T *x, Index length) {
  int flawed = 0;
  EACH(n, AHEAD) flawed |= !isfinite(x[lesser((GROUP * AHEAD + n) * THREADS + THREAD, length - 1)]);
  if (flawed) *finite = 0;
}
