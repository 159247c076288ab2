// Casts, by the rules of kernel.Convert. With constant types, a compiler leaves only the steps that those need.

DEVICE float from_bfloat16(uint bits) { return bits_float(bits << 16); }

DEVICE float from_float16(uint bits) {
  const uint sign = (bits & 0x8000) << 16, rest = bits & 0x7fff;
  if (rest >= 0x7c00) return bits_float(sign | 0x7f800000 | (rest & 0x3ff) << 13 | (rest > 0x7c00 ? 0x400000 : 0));
  if (rest < 0x400) return bits_float(sign | float_bits((float)rest * 0x1p-24f));
  return bits_float(sign | ((rest << 13) + (112u << 23)));
}

DEVICE uint to_bfloat16(float x) {
  const uint bits = float_bits(x);
  return x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE uint to_float16(float x) {
  const uint sign = float_bits(x) >> 16 & 0x8000, rest = float_bits(x) & 0x7fffffff;
  if (x != x) return sign | 0x7e00 | (rest >> 13 & 0x3ff);
  if (rest >= 0x477ff000) return sign | 0x7c00;
  if (rest < 0x38800000) return sign | (uint)nearest_int(bits_float(rest) * 0x1p24f);
  return sign | ((rest + 0xfff + (rest >> 13 & 1) - (112u << 23)) >> 13);
}

// rounded_to_odd lets a second rounding give the result of a single one.
DEVICE float rounded_to_odd(double wide) {
  const float narrow = (float)wide;
  const uint bits = float_bits(narrow);
  if ((double)narrow == wide || (bits & 1) || wide != wide) return narrow;
  return bits_float(fabs((double)narrow) > fabs(wide) ? bits - 1 : bits + 1);
}

DEVICE double real_of(int dtype, ulong bits) {
  if (dtype == FLOAT64) return bits_double(bits);
  if (dtype == FLOAT32) return bits_float(bits);
  if (dtype == FLOAT16) return from_float16((uint)bits);
  if (dtype == BFLOAT16) return from_bfloat16((uint)bits);
  return dtype == UINT64 ? (double)bits : (double)integer_of(dtype, bits);
}

DEVICE ulong saturated(int to, double x) {
  const int is_signed = to <= INT64;
  const ulong highest = ~0ul >> (64 - 8 * size_of(to) + is_signed);
  const long lowest = is_signed ? (long)~highest : 0;
  if (x != x) return 0;
  if (x <= (double)lowest) return (ulong)lowest;
  if (x >= (double)highest) return highest;
  return is_signed ? (ulong)(long)x : (ulong)x;
}

// converted takes an element's bits with zeros above them. Those above its result are rubbish.
DEVICE ulong converted(int to, int from, ulong bits) {
  const bool from_float = from >= FLOAT16;
  if (to == from) return bits;
  if (to == BOOL) return from_float ? real_of(from, bits) != 0 : bits != 0;
  if (to < FLOAT16) return from_float ? saturated(to, real_of(from, bits)) : (ulong)integer_of(from, bits);
  if (to == FLOAT64) return double_bits(real_of(from, bits));
  if (to == FLOAT16) return to_float16(rounded_to_odd(real_of(from, bits)));
  if (to == BFLOAT16) return to_bfloat16(rounded_to_odd(real_of(from, bits)));
  if (from_float) return float_bits((float)real_of(from, bits));
  return float_bits(from == UINT64 ? (float)bits : (float)integer_of(from, bits));
}
