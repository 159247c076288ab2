// The powers of internal/elementary, step for step.
#include "elementary.h"

typedef struct { double high, low; } Pair;

DEVICE Pair pair_of(double high, double low) {
  const Pair p = {high, low};
  return p;
}

DEVICE Pair exact_sum(double a, double b) {
  const double sum = a + b, from_b = sum - a;
  return pair_of(sum, (a - (sum - from_b)) + (b - from_b));
}

DEVICE Pair halves_of(double a) {
  const double spread = a * 134217729, high = spread - (spread - a);
  return pair_of(high, a - high);
}

DEVICE Pair pair_plus(Pair p, Pair q) {
  const Pair sum = exact_sum(p.high, q.high);
  return exact_sum(sum.high, sum.low + p.low + q.low);
}

DEVICE Pair pair_times(Pair p, Pair q) {
  const Pair a = halves_of(p.high), b = halves_of(q.high);
  const double product = p.high * q.high;
  const double lost = a.high * b.high - product + a.high * b.low + a.low * b.high + a.low * b.low;
  return exact_sum(product, lost + p.high * q.low + p.low * q.high);
}

DEVICE Pair times_ln2(double whole) { return exact_sum(whole * LN2_HIGH, whole * LN2_LOW); }

DEVICE Pair log_pair(double a) {
  const bool denormal = a < 0x1p-1022;
  int n;
  const double fraction = around_one(denormal ? a * 0x1p52 : a, &n);
  const Pair divisor = exact_sum(fraction, 1);
  const double first = (fraction - 1) / divisor.high;
  const Pair back = pair_times(divisor, pair_of(first, 0));
  const Pair s = exact_sum(first, (fraction - 1 - back.high - back.low) / divisor.high), square = pair_times(s, s);
  POLYNOMIAL(tail, square.high, 2.0 / 27, 2.0 / 25, 2.0 / 23, 2.0 / 21, 2.0 / 19, 2.0 / 17, 2.0 / 15, 2.0 / 13, 2.0 / 11,
             2.0 / 9, 2.0 / 7, 2.0 / 5);
  Pair series = pair_plus(pair_of(0x15555555555555p-53, 0x15555555555555p-107), pair_of(square.high * tail, 0));
  series = pair_plus(pair_times(series, square), pair_of(2, 0));
  return pair_plus(pair_times(series, s), times_ln2(denormal ? n - 52 : n));
}

DEVICE double exp_of_pair(Pair x) {
  const double whole = rint(x.high * LOG2_E);
  const Pair r = pair_plus(x, times_ln2(-whole)), one = pair_of(1, 0);
  POLYNOMIAL(tail, r.high, 1.0 / 87178291200, 1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800,
             1.0 / 362880, 1.0 / 40320, 1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6);
  const Pair series = pair_plus(pair_times(pair_plus(pair_times(exact_sum(0.5, r.high * tail), r), one), r), one);
  const int n = (int)whole;
  return series.high * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

DEVICE double precise_power(double a, double y) {
  const Pair logarithm = log_pair(a);
  const double rough = y * logarithm.high;
  if (fabs(rough) > 746) return rough < 0 ? 0 : INFINITE;
  return exp_of_pair(pair_times(logarithm, pair_of(y, 0)));
}

DEVICE double line(double x, double slope, double intercept) { return x * slope + intercept; }

DEVICE double rough_power(double a, double y) {
  int n;
  const double fraction = around_one(a, &n), s = (fraction - 1) / (fraction + 1), s2 = s * s, s4 = s2 * s2;
  const double series = line(s4 * s4, line(s4, line(s2, 2.0 / 15, 2.0 / 13), line(s2, 2.0 / 11, 2.0 / 9)),
                             line(s4, line(s2, 2.0 / 7, 2.0 / 5), line(s2, 2.0 / 3, 2)));
  const double logarithm = y * line(s, series, n * LN2);
  if (fabs(logarithm) > 110) return logarithm < 0 ? 0 : INFINITE;
  const double whole = line(logarithm, LOG2_E, 0x3p51) - 0x3p51, r = line(whole, -LN2, logarithm), r2 = r * r;
  const double high =
      line(r2, line(r2, line(r, 1.0 / 362880, 1.0 / 40320), line(r, 1.0 / 5040, 1.0 / 720)), line(r, 1.0 / 120, 1.0 / 24));
  return line(r2 * r2, high, line(r2, line(r, 1.0 / 6, 1.0 / 2), r + 1)) * power_of_two((int)whole);
}

// signed_power is rough if its result is to be a float32.
DEVICE double signed_power(double x, double y, bool rough) {
  const double a = fabs(x);
  const bool whole = y == trunc(y);
  if (y == 0 || x == 1) return 1;
  if (x != x || y != y || (x < 0 && !isinf(x) && !whole)) return NOT_A_NUMBER;
  double power = (a > 1) == (y > 0) ? INFINITE : 0;
  if (a == 1) power = 1;
  else if (a != 0 && !isinf(a) && !isinf(y)) power = rough ? rough_power(a, y) : precise_power(a, y);
  return (long)double_bits(x) < 0 && whole && fabs(y) < 0x1p53 && ((long)y & 1) ? -power : power;
}
