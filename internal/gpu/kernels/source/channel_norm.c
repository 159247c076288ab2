// See kernel/channel_norm.go and kernel/columns.go. x is [examples, length], with the channels running fastest, and each
// example has a moment for each channel. For its sums an example is cut into rows of some width, those into parts, and
// those into at most so many blocks.
PARAMETERS(const T *x, Index examples, Index length, Index channels, Index width, Index parts, Index blocks);

// A Column is the elements that one thread sums.
typedef struct { Index start, stop, moment; } Column;

DEVICE Column column_at(const Job *job, Index thread) {
  const Index lane = thread % job->width, block = thread / job->width % job->blocks;
  const Index part = thread / job->width / job->blocks % job->parts, example = thread / job->width / job->blocks / job->parts;
  const long rows = ceil_div(job->length, job->width);
  const long first = rows * part / job->parts + (long)block * SEQUENTIAL_ROWS, end = rows * (part + 1) / job->parts;
  const Index stop = lesser((Index)(first + SEQUENTIAL_ROWS < end ? first + SEQUENTIAL_ROWS : end) * job->width, job->length);
  const Column c = {example * job->length + (Index)first * job->width + lane, example * job->length + stop,
                    example * job->channels + lane % job->channels};
  return c;
}

DEVICE Index column_count(const Job *job) { return job->examples * job->parts * job->blocks * job->width; }

// part_totals takes the pairs of sums of all columns, and gives a pair for each channel of each part.
KERNEL part_totals(double *totals, const double *sums) {
  const Index row = 2 * job->channels, each = 2 * job->blocks * job->width;
  if (POSITION >= job->examples * job->parts * row) return;
  double total = 0;
  for (Index i = POSITION % row; i < each; i += row) total += sums[POSITION / row * each + i];
  totals[POSITION] = total;
}

DEVICE double total_of(const Job *job, const GLOBAL double *totals, Index moment, int which) {
  totals += 2 * (moment / job->channels * job->parts * job->channels + moment % job->channels) + which;
  double total = totals[0];
  for (Index part = 1; part < job->parts; part++) total += totals[2 * part * job->channels];
  return total;
}

// start_moments takes the first pixel for the pivot. For float64 it takes each channel's largest magnitude, to find a scale.
KERNEL start_moments(double *means, double *scales, const T *largest) {
  if (POSITION >= job->examples * job->channels) return;
  means[POSITION] = job->x[POSITION / job->channels * job->length + POSITION % job->channels];
  int exponent = 0;
  if (sizeof(T) == 8 && largest[POSITION] != 0 && isfinite(largest[POSITION])) {
    exponent = (int)(double_bits((double)largest[POSITION]) >> 52) - 1022;
  }
  scales[POSITION] = power_of_two(-(int)lesser(greater(exponent, -1000), 1000));
}

KERNEL sum_powers(double *sums, const double *means, const double *scales) {
  if (POSITION >= column_count(job)) return;
  const Column c = column_at(job, POSITION);
  const double scale = scales[c.moment], pivot = means[c.moment] * scale;
  double first = 0, second = 0;
  for (Index i = c.start; i < c.stop; i += job->width) {
    const double distance = job->x[i] * scale - pivot;
    first += distance;
    second += distance * distance;
  }
  sums[2 * POSITION] = first;
  sums[2 * POSITION + 1] = second;
}

KERNEL finish_moments(double *means, double *deviations, const double *scales, const double *totals) {
  const Index i = POSITION, pixels = job->length / job->channels;
  if (i >= job->examples * job->channels) return;
  const double offset = total_of(job, totals, i, 0) / pixels, variance = total_of(job, totals, i, 1) / pixels - offset * offset;
  deviations[i] = sqrt(variance <= 0 ? 0 : variance) / scales[i];
  means[i] = variance != variance ? variance : (means[i] * scales[i] + offset) / scales[i];
}

// A Factors is what a norm needs of one channel of one example.
typedef struct { T half_mean, residue, inverse, reciprocal, weight, bias, low, high; } Factors;

KERNEL norm_factors(Factors *factors, const double *means, const double *deviations, const T *weight, const T *bias, T low,
                    T high) {
  const Index i = POSITION;
  if (i >= job->examples * job->channels) return;
  const double half_mean = means[i] * 0.5, inverse = 2 / deviations[i];
  const Factors f = {(T)half_mean, sizeof(T) == 4 ? (T)(half_mean - (T)half_mean) : 0, (T)inverse, (T)(inverse * 0.5),
                     weight[i % job->channels], bias[i % job->channels], low, high};
  factors[i] = f;
}

DEVICE T normal_of(Factors f, T x) { return (x * (T)0.5 - f.half_mean - f.residue) * f.inverse; }

// passed returns the gradient that the activation lets through.
DEVICE T passed(Factors f, T normal, T outer) {
  const T y = normal * f.weight + f.bias;
  return y <= f.low || f.high <= y ? 0 : outer;
}

DEVICE Index moment_of(const Job *job, Index i) { return i / job->length * job->channels + i % job->channels; }

KERNEL channel_norm(T *out, const Factors *factors) {
  if (POSITION >= job->examples * job->length) return;
  const Factors f = factors[moment_of(job, POSITION)];
  const T y = normal_of(f, job->x[POSITION]) * f.weight + f.bias;
  out[POSITION] = y < f.low ? f.low : f.high < y ? f.high : y;
}

KERNEL sum_gradients(double *sums, const Factors *factors, const T *outer) {
  if (POSITION >= column_count(job)) return;
  const Column c = column_at(job, POSITION);
  const Factors f = factors[c.moment];
  T of_weight = 0, of_bias = 0;
  for (Index i = c.start; i < c.stop; i += job->width) {
    const T normal = normal_of(f, job->x[i]), gradient = passed(f, normal, outer[i]);
    of_weight += gradient * normal;
    of_bias += gradient;
  }
  sums[2 * POSITION] = of_weight;
  sums[2 * POSITION + 1] = of_bias;
}

KERNEL finish_gradients(T *of_weight, T *of_bias, const double *totals) {
  if (POSITION >= job->examples * job->channels) return;
  of_weight[POSITION] = (T)total_of(job, totals, POSITION, 0);
  of_bias[POSITION] = (T)total_of(job, totals, POSITION, 1);
}

KERNEL channel_norm_gradient(T *out, const Factors *factors, const T *outer, const T *mean_products, const T *mean_gradients) {
  if (POSITION >= job->examples * job->length) return;
  const Index moment = moment_of(job, POSITION);
  const Factors f = factors[moment];
  const T normal = normal_of(f, job->x[POSITION]);
  const T through_moments = normal * mean_products[moment] + mean_gradients[moment];
  out[POSITION] = (passed(f, normal, outer[POSITION]) * f.weight - through_moments) * f.reciprocal;
}
