// The float64 functions of internal/elementary, step for step. That package explains them.

#define LN2 0x1.62e42fefa39efp-1
#define LN2_HIGH 0xb17217f7p-32
#define LN2_LOW 0x1.a39ef35793c76p-33
#define LOG2_E 0x1.71547652b82fep+0
#define ROOT_HALF 0x1.6a09e667f3bcdp-1
#define PI 0x1.921fb54442d18p+1

// POLYNOMIAL declares a variable. It takes the coefficient of the highest power first.
#define POLYNOMIAL(sum, x, ...)                                              \
  const double sum##_terms[] = {__VA_ARGS__};                                \
  double sum = sum##_terms[0];                                               \
  EACH(term, (int)(sizeof(sum##_terms) / sizeof(double)) - 1) sum = sum * (x) + sum##_terms[term + 1]

DEVICE double power_of_two(int n) { return bits_double((ulong)(n + 1023) << 52); }
DEVICE double within(double x, double low, double high) { return x < low ? low : high < x ? high : x; }

DEVICE double split_exp(double x, int *n) {
  const double whole = rint(x * LOG2_E), r = x - whole * LN2_HIGH - whole * LN2_LOW;
  POLYNOMIAL(series, r, 1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320,
             1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 1.0 / 2);
  *n = (int)whole;
  return r + r * r * series;
}

DEVICE double exp64(double x) {
  if (x != x) return x;
  int n;
  const double excess = split_exp(within(x, -746, 710), &n);
  return (1 + excess) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

DEVICE double expm1_64(double x) {
  if (x != x || fabs(x) < 0x1p-54) return x;
  int n;
  const double excess = split_exp(within(x, -40, 710), &n), scale = power_of_two(n - 1);
  return 2 * (scale * excess + (scale - 0.5));
}

DEVICE double tanh64(double x) {
  if (x != x) return x;
  int n;
  const double a = within(fabs(x), 0, 20), excess = split_exp(a + a, &n), scale = power_of_two(n);
  const double grown = scale * excess + (scale - 1);
  return copysign(grown / (grown + 2), x);
}

DEVICE double erf64(double x) {
  const double a = within(fabs(x), 0, 6);
  if (a < 1) {
    POLYNOMIAL(ratio, x * x, -7.783072047256754e-10, 1.3712628814674872e-08, -1.6206608356867929e-07,
               1.6447154868122808e-06, -1.4924712509522804e-05, 0.0001205529346521502, -0.000854832591965114,
               0.005223977605729029, -0.026866170643026575, 0.11283791670943219, -0.3761263890318347,
               0.12837916709551256);
    return x + x * ratio;
  }
  POLYNOMIAL(logarithm, a - 1, -4.777868207634251e-12, 1.1752487508682114e-10, -1.3025178793586553e-09,
             8.428841004726806e-09, -3.3071660431991294e-08, 5.7227819030923896e-08, 2.061713408877293e-07,
             -2.133619017981493e-06, 9.672840880467775e-06, -2.7199846221685276e-05, 2.629665732347278e-05,
             0.0002373163738623397, -0.0019779012210870256, 0.010033825184679004, -0.04156109802630228,
             -0.8431072563592932, -2.6389675142347806, -1.8496055099332482);
  return copysign(1 - exp64(logarithm), x);
}

// around_one writes a positive x, which is not denormal, as 2^n times a fraction between the roots of 1/2 and 2.
DEVICE double around_one(double x, int *n) {
  *n = (int)((long)(double_bits(x) - double_bits(ROOT_HALF)) >> 52);
  return bits_double(double_bits(x) - ((ulong)(long)*n << 52));
}

DEVICE double log64(double x) {
  if (x == 0) return -INFINITE;
  if (x < 0) return NOT_A_NUMBER;
  if (!isfinite(x)) return x;
  const bool denormal = x < 0x1p-1022;
  int n;
  const double f = around_one(denormal ? x * 0x1p52 : x, &n) - 1, s = f / (2 + f), square = s * s;
  POLYNOMIAL(series, square, 2.0 / 21, 2.0 / 19, 2.0 / 17, 2.0 / 15, 2.0 / 13, 2.0 / 11, 2.0 / 9, 2.0 / 7, 2.0 / 5, 2.0 / 3);
  const double whole = denormal ? n - 52 : n;
  return whole * LN2_HIGH + f + (whole * LN2_LOW - s * (f - square * series));
}

DEVICE double log1p64(double x) {
  const double sum = 1 + x;
  if (sum == 1) return x;
  const double logarithm = log64(sum);
  return sum == 0 || isinf(sum) ? logarithm : logarithm + (x - (sum - 1)) / sum;
}

DEVICE double softplus64(double x) {
  const double e = exp64(-fabs(x)), sum = 1 + e;
  return (x <= 0 ? 0 : x) + (log64(sum) + (e - (sum - 1)) / sum);
}

DEVICE double cos_near_zero(double x) {
  POLYNOMIAL(series, x * x, 1.0 / 20922789888000, -1.0 / 87178291200, 1.0 / 479001600, -1.0 / 3628800, 1.0 / 40320,
             -1.0 / 720, 1.0 / 24, -1.0 / 2, 1);
  return series;
}

DEVICE double sin_near_zero(double x) {
  const double square = x * x;
  POLYNOMIAL(series, square, 1.0 / 355687428096000, -1.0 / 1307674368000, 1.0 / 6227020800, -1.0 / 39916800,
             1.0 / 362880, -1.0 / 5040, 1.0 / 120, -1.0 / 6);
  return x + x * square * series;
}

DEVICE double cos_pi(double x) {
  const double r = fabs(x - 2 * rint(x / 2));
  if (r <= 0.25) return cos_near_zero(PI * r);
  return r < 0.75 ? sin_near_zero(PI * (0.5 - r)) : -cos_near_zero(PI * (1 - r));
}

TABLE ulong two_over_pi[] = {
    0x0000000000000000ul, 0xa2f9836e4e441529ul, 0xfc2757d1f534ddc0ul, 0xdb6295993c439041ul, 0xfe5163abdebbc561ul,
    0xb7246e3a424dd2e0ul, 0x06492eea09d1921cul, 0xfe1deb1cb129a73eul, 0xe88235f52ebb4484ul, 0xe99c7026b45f7e41ul,
    0x3991d639835339f4ul, 0x9c845f8bbdf9283bul, 0x1ff897ffde05980ful, 0xef2f118b5a0a6d1ful, 0x6d367ecf27cb09b7ul,
    0x4f463f669e5fea2dul, 0x7527bac7ebe5f17bul, 0x3d0739f78a5292eaul, 0x6bfb5fb11f8d5d08ul, 0x56033046fc7b6babul,
};

// shifted_in returns high, moved up by less than 64 bits, and followed by the first bits of low.
DEVICE ulong shifted_in(ulong high, ulong low, int shift) { return high << shift | low >> 1 >> (63 - shift); }

DEVICE ulong two_over_pi_from(int bit) { return shifted_in(two_over_pi[bit / 64], two_over_pi[bit / 64 + 1], bit % 64); }

DEVICE double right_angles(double a, int *whole) {
  const ulong mantissa = (double_bits(a) & 0xffffffffffffful) | 1ul << 52;
  const int first = (int)(double_bits(a) >> 52) - 1075 + 62;
  const ulong second = two_over_pi_from(first + 64), third = two_over_pi_from(first + 128);
  const ulong carried = high_product(mantissa, third);
  ulong middle = mantissa * second + carried;
  ulong high = high_product(mantissa, second) + mantissa * two_over_pi_from(first) + (middle < carried);
  *whole = (int)((high + (1ul << 61)) >> 62);
  high = shifted_in(high, middle, 2);
  middle = shifted_in(middle, mantissa * third, 2);
  const bool negative = (long)high < 0;
  if (negative) high = ~high, middle = ~middle;
  const int zeros = leading_zeros(high);
  const ulong radians = high_product(shifted_in(high, middle, zeros), 0xc90fdaa22168c235ul);
  const double rest = (double)(long)(radians >> 1) * power_of_two(-62 - zeros);
  return negative ? -rest : rest;
}

DEVICE double sin_turned(double a, int quarters) {
  if (!isfinite(a)) return NOT_A_NUMBER;
  int whole = 0;
  if (a > PI / 4) a = right_angles(a, &whole);
  quarters += whole;
  const double result = quarters & 1 ? cos_near_zero(a) : sin_near_zero(a);
  return quarters & 2 ? -result : result;
}

DEVICE double sin64(double x) {
  const double sine = sin_turned(fabs(x), 0);
  return x == 0 ? x : x < 0 ? -sine : sine;
}

DEVICE double cos64(double x) { return sin_turned(fabs(x), 1); }
