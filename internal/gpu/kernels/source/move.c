KERNEL fill(char *out, int size, Index length, long bits) {
  if (POSITION < length) store_bits(out, size, POSITION, (ulong)bits);
}

KERNEL iota(long *out, Index length) {
  if (POSITION < length) out[POSITION] = POSITION;
}

KERNEL copy(char *out, const char *x, int size, Index length, int rank, Index shape[AXES], Index out_strides[AXES],
            Index x_strides[AXES]) {
  const Index i = POSITION;
  if (i >= length) return;
  store_bits(out, size, offset_of(i, rank, shape, out_strides), load_bits(x, size, offset_of(i, rank, shape, x_strides)));
}

// transpose is copy for arrays that lie in order along different axes: x along the rows, and out along the columns. A group
// turns a square in local memory, so that it reads and writes whole lines. The walk is that of the other axes.
KERNEL transpose(char *out, const char *x, int size, Index rows, Index columns, Index out_row, Index x_column, int rank,
                 Index shape[AXES], Index out_strides[AXES], Index x_strides[AXES]) {
  SHARED ulong square[SIDE][SIDE + 1];
  const Index across = ceil_div(columns, SIDE), down = ceil_div(rows, SIDE), matrix = GROUP / across / down;
  const Index top = GROUP / across % down * SIDE, left = GROUP % across * SIDE;
  const Index from = offset_of(matrix, rank, shape, x_strides), to = offset_of(matrix, rank, shape, out_strides);
  const int lane = THREAD % SIDE;
  for (int i = THREAD / SIDE; i < SIDE; i += THREADS / SIDE) {
    if (top + lane < rows && left + i < columns) square[lane][i] = load_bits(x, size, from + top + lane + (left + i) * x_column);
  }
  SYNC();
  for (int i = THREAD / SIDE; i < SIDE; i += THREADS / SIDE) {
    if (top + i < rows && left + lane < columns) store_bits(out, size, to + (top + i) * out_row + left + lane, square[i][lane]);
  }
}
