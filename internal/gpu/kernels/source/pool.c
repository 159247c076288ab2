// See kernel/pool.go and kernel/average.go. Each pair is for the height and the width.
PARAMETERS(Index count, Index channels, Index large[2], Index small[2], Index size[2], Index stride[2], Index padding[2]);

// A Pixel is an element of some images.
typedef struct { Index image, y, x, channel; } Pixel;

DEVICE Pixel pixel_at(const Job *job, const Index *lengths, Index i) {
  const Index pixel = i / job->channels;
  const Pixel p = {pixel / lengths[1] / lengths[0], pixel / lengths[1] % lengths[0], pixel % lengths[1], i % job->channels};
  return p;
}

// under returns the element under a tap of the window of a pooled pixel, or -1 in the padding.
DEVICE Index under(const Job *job, Pixel p, Index tap) {
  const Index y = p.y * job->stride[0] - job->padding[0] + tap / job->size[1];
  const Index x = p.x * job->stride[1] - job->padding[1] + tap % job->size[1];
  if (y < 0 || y >= job->large[0] || x < 0 || x >= job->large[1]) return -1;
  return ((p.image * job->large[0] + y) * job->large[1] + x) * job->channels + p.channel;
}

KERNEL max_pool(T *out, int *chosen, const T *x) {
  if (POSITION >= job->count) return;
  const Pixel p = pixel_at(job, job->small, POSITION);
  T best = -INFINITE;
  Index index = 0;
  for (Index tap = job->size[0] * job->size[1] - 1; tap >= 0; tap--) {
    const Index i = under(job, p, tap);
    if (i >= 0 && (x[i] >= best || x[i] != x[i])) best = x[i], index = tap;
  }
  out[POSITION] = best;
  chosen[POSITION] = (int)index;
}

KERNEL average_pool(T *out, const T *x) {
  if (POSITION >= job->count) return;
  const Pixel p = pixel_at(job, job->small, POSITION);
  const Index taps = job->size[0] * job->size[1], blocks = ceil_div(taps, LONGEST_CHAIN);
  T sums[TREE_HEIGHT];
  int held = 0;
  for (Index block = 0; block < blocks; block++) {
    T sum = 0;
    for (Index tap = lesser((block + 1) * LONGEST_CHAIN, taps) - 1; tap >= block * LONGEST_CHAIN; tap--) {
      if (under(job, p, tap) >= 0) sum += x[under(job, p, tap)];
    }
    for (int merges = merges_after(block, blocks); merges > 0; merges--) sum = sums[--held] + sum;
    sums[held++] = sum;
  }
  out[POSITION] = sums[0] / (T)taps;
  if (isfinite(sums[0])) return;
  double shrunk = 0;  // in case only the sum was too large
  for (Index tap = 0; tap < taps; tap++) {
    if (under(job, p, tap) >= 0) shrunk += (double)x[under(job, p, tap)] * 0x1p-32;
  }
  out[POSITION] = (T)(shrunk / (taps * 0x1p-32));
}

// The windows along an axis that cover a position lie from first_window up to end_window.
DEVICE Index first_window(const Job *job, int axis, Index position) {
  return ceil_div(greater(position + job->padding[axis] - job->size[axis] + 1, 0), job->stride[axis]);
}

DEVICE Index end_window(const Job *job, int axis, Index position) {
  return lesser((position + job->padding[axis]) / job->stride[axis] + 1, job->small[axis]);
}

// unpool gives each pixel the gradients of the windows that cover it, patch by patch, and sums them in the type Sum.
KERNEL unpool(T *out, const T *outer, const int *chosen, bool averages, Index down, Index across) {
  if (POSITION >= job->count) return;
  const Pixel p = pixel_at(job, job->large, POSITION);
  const Index top = first_window(job, 0, p.y), bottom = end_window(job, 0, p.y);
  const Index left = first_window(job, 1, p.x), right = end_window(job, 1, p.x);
  Sum sum = 0;
  for (Index band = top / down * down; band < bottom; band += down) {
    for (Index patch = left / across * across; patch < right; patch += across) {
      for (Index y = greater(band, top); y < lesser(band + down, bottom); y++) {
        for (Index x = greater(patch, left); x < lesser(patch + across, right); x++) {
          const Index i = ((p.image * job->small[0] + y) * job->small[1] + x) * job->channels + p.channel;
          const Index tap = (p.y + job->padding[0] - y * job->stride[0]) * job->size[1] + p.x + job->padding[1] - x * job->stride[1];
          if (averages) sum += (Sum)outer[i] / (Sum)(job->size[0] * job->size[1]);
          else if (chosen[i] == tap) sum += outer[i];
        }
      }
    }
  }
  out[POSITION] = (T)sum;
}
