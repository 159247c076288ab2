// See kernel/reduce.go. The operand is [outer, length, inner]. Its rows are joined into wider ones, which are folded down
// in halves, and then the lanes of the wide row are folded by halves too.

// reduce_rows folds the rows under each of the 2^depth nodes of one level of the tree. A node that ends higher up gives its
// rows to its last descendant, and the others get the identity. out is [nodes, outer, width].
KERNEL reduce_rows(T *out, const T *x, int op, long identity, Index outer, Index block, Index width, Index rows, int depth) {
  const Index lane = POSITION % width, index = POSITION / width % outer, node = POSITION / width / outer;
  if (node >> depth) return;
  Index first = 0;
  for (int level = depth - 1; level >= 0; level--) {
    const Index left = rows > SEQUENTIAL_ROWS ? rows / 2 : 0;
    if (node >> level & 1) first += left, rows -= left;
    else rows = left;
  }
  x += index * block + first * width + lane;
  T total = rows ? x[0] : FLOAT(identity);
  for (Index row = 1; row < rows; row++) total = OP(fold)(op, total, x[row * width]);
  out[POSITION] = total;
}

// reduce_nodes takes the tree up by at most LEVELS levels.
KERNEL reduce_nodes(T *out, const T *x, int op, Index length, Index width, int levels) {
  if (POSITION >= length) return;
  x += ((POSITION / width) << levels) * width + POSITION % width;
  T totals[1 << LEVELS];
  EACH(i, 1 << LEVELS) totals[i] = i >> levels ? 0 : x[i * width];
  EACH(level, LEVELS) {
    EACH(i, 1 << (LEVELS - 1)) {
      if (level < levels && i < 1 << (LEVELS - 1 - level)) totals[i] = OP(fold)(op, totals[2 * i], totals[2 * i + 1]);
    }
  }
  out[POSITION] = totals[0];
}

// reduce_lanes folds a few wide rows, adds what was left over of x, and folds the lanes. A group takes as many blocks as fit.
KERNEL reduce_lanes(T *out, const T *wide, Index wide_block, Index rows, const T *x, Index block, int op, Index outer,
                    int width, int inner) {
  SHARED T lanes[LANE_COUNT];
  const Index first = GROUP * (LANE_COUNT / width), rest = block % width;
  const int blocks = (int)lesser(LANE_COUNT / width, outer - first);
  TOGETHER(i, blocks * width) {
    const Index index = first + i / width, lane = i % width;
    T total = wide[index * wide_block + lane];
    for (Index row = 1; row < rows; row++) total = OP(fold)(op, total, wide[index * wide_block + row * width + lane]);
    lanes[i] = lane < rest ? OP(fold)(op, total, x[(index + 1) * block - rest + lane]) : total;
  }
  SYNC();
  for (int whole = width; whole > inner;) {
    const int kept = (whole / inner + 1) / 2 * inner, pairs = whole - kept;
    TOGETHER(i, blocks * pairs) {
      const Index lane = i / pairs * width + i % pairs;
      lanes[lane] = OP(fold)(op, lanes[lane], lanes[lane + kept]);
    }
    whole = kept;
    SYNC();
  }
  TOGETHER(i, blocks * inner) out[first * inner + i] = lanes[i / inner * width + i % inner];
}

// cumulative_sum has a thread for each line along the axis, since each is one chain of additions in the type Sum.
KERNEL cumulative_sum(T *out, const T *x, Index lines, Index length, Index inner, bool reverse) {
  if (POSITION >= lines) return;
  const Index start = POSITION / inner * length * inner + POSITION % inner;
  Sum sum = 0;
  for (Index i = 0; i < length; i++) {
    const Index place = start + (reverse ? length - 1 - i : i) * inner;
    sum += (Sum)x[place];
    out[place] = (T)sum;
  }
}
