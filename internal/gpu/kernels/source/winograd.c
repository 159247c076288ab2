// See kernel/winograd.go and kernel/transforms.go. Each transform takes a square d to M d M', down the columns first. The
// planes are [16, squares, channels], and a thread does one channel of one square.

enum { FROM_PIXELS, FROM_FILTER, TO_RESULTS, FROM_RESULTS, TO_FILTER };

// transform_line multiplies a line by the M of its kind, in place.
DEVICE void transform_line(int kind, T *line, int step) {
  const T a = line[0], b = line[step], c = line[2 * step], d = line[3 * step];
#define LINE(w, x, y, z) line[0] = w, line[step] = x, line[2 * step] = y, line[3 * step] = z
  if (kind == FROM_PIXELS) LINE(a - c, b + c, b - c, b - d);
  if (kind == FROM_FILTER) LINE(a, a + b + c, a - b + c, c);
  if (kind == TO_RESULTS) LINE(a + b + c, b - c + d, 0, 0);
  if (kind == FROM_RESULTS) LINE(a, a + b, a - b, b);
  if (kind == TO_FILTER) LINE(a + b + c, b - c, b + c + d, 0);
}

DEVICE void transform(int kind, T square[16]) {
  EACH(column, 4) transform_line(kind, square + column, 4);
  EACH(row, 4) transform_line(kind, square + 4 * row, 1);
}

DEVICE T line_factor(int i) { return i == 0 ? 1 : i == 1 ? (T)0.5 : i == 2 ? (T)-0.5 : -1; }
DEVICE T plane_factor(int plane) { return line_factor(plane / 4) * line_factor(plane % 4); }

// The images are [examples, height, width, channels], and each has a grid of squares.
PARAMETERS(Index plane_length, Index channels, Index lengths[2], Index grid[2], Index padding[2]);

// element_of returns where a pixel of a thread's square lies in the images, or -1 if it is outside.
DEVICE Index element_of(const Job *job, Index thread, int row, int column) {
  const Index square = thread / job->channels, line = square / job->grid[1];
  const Index y = 2 * (line % job->grid[0]) - job->padding[0] + row, x = 2 * (square % job->grid[1]) - job->padding[1] + column;
  if (y < 0 || y >= job->lengths[0] || x < 0 || x >= job->lengths[1]) return -1;
  return ((line / job->grid[0] * job->lengths[0] + y) * job->lengths[1] + x) * job->channels + thread % job->channels;
}

// images_to_planes takes the pixels under each square, or else the gradient of its results.
KERNEL images_to_planes(T *planes, const T *x, bool of_results) {
  if (POSITION >= job->plane_length) return;
  T square[16];
  EACH(i, 16) {
    const Index place = of_results && (i / 4 > 1 || i % 4 > 1) ? -1 : element_of(job, POSITION, i / 4, i % 4);
    square[i] = place < 0 ? 0 : x[place];
  }
  if (of_results) transform(FROM_RESULTS, square);
  else transform(FROM_PIXELS, square);
  EACH(i, 16) planes[i * job->plane_length + POSITION] = square[i];
}

// Results that are not finite are stored as NaN, for mend_all to compute by the definition.
KERNEL planes_to_images(T *out, const T *planes, const T *bias, bool has_bias, bool relu) {
  if (POSITION >= job->plane_length) return;
  T square[16];
  EACH(i, 16) square[i] = planes[i * job->plane_length + POSITION];
  transform(TO_RESULTS, square);
  EACH(row, 2) EACH(column, 2) {
    const Index place = element_of(job, POSITION, row, column);
    const T sum = square[4 * row + column], biased = has_bias ? sum + bias[POSITION % job->channels] : sum;
    if (place >= 0) out[place] = !isfinite(sum) ? NOT_A_NUMBER : relu ? OP(Relu)(biased) : biased;
  }
}

// filters_to_planes takes filters of [3, 3, plane_length], and turns them round if asked.
KERNEL filters_to_planes(T *planes, const T *filters, bool reversed) {
  if (POSITION >= job->plane_length) return;
  T square[16];
  EACH(i, 16) {
    const int tap = i / 4 * 3 + i % 4;
    square[i] = i / 4 < 3 && i % 4 < 3 ? filters[(reversed ? 8 - tap : tap) * job->plane_length + POSITION] : 0;
  }
  transform(FROM_FILTER, square);
  EACH(i, 16) planes[i * job->plane_length + POSITION] = square[i] * plane_factor(i);
}

// planes_to_filters takes planes of [inputs, channels], and gives [channels, inputs, 3, 3].
KERNEL planes_to_filters(T *out, const T *planes) {
  if (POSITION >= job->plane_length) return;
  T square[16];
  EACH(i, 16) square[i] = planes[i * job->plane_length + POSITION] * plane_factor(i);
  transform(TO_FILTER, square);
  out += 9 * (POSITION % job->channels * (job->plane_length / job->channels) + POSITION / job->channels);
  EACH(row, 3) EACH(column, 3) {
    const T sum = square[4 * row + column];
    out[3 * row + column] = isfinite(sum) ? sum : NOT_A_NUMBER;
  }
}
