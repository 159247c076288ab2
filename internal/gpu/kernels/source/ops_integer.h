// The elementwise ops of one integer type. They compute in the unsigned type U, since they have to wrap.

DEVICE T OP(Add)(T a, T b) { return (T)((U)a + (U)b); }
DEVICE T OP(Sub)(T a, T b) { return (T)((U)a - (U)b); }
DEVICE T OP(Mul)(T a, T b) { return (T)((U)a * (U)b); }
DEVICE T OP(MulAdd)(T a, T b, T c) { return OP(Add)(OP(Mul)(a, b), c); }
DEVICE T OP(Neg)(T a) { return OP(Sub)(0, a); }
DEVICE T OP(Sign)(T a) { return (T)((a > 0) - (a != 0 && !(a > 0))); }
DEVICE bool OP(isNegative)(T a) { return a != 0 && !(a > 0); }
DEVICE T OP(Abs)(T a) { return OP(isNegative)(a) ? OP(Neg)(a) : a; }
DEVICE T OP(Maximum)(T a, T b) { return a < b ? b : a; }
DEVICE T OP(Minimum)(T a, T b) { return b < a ? b : a; }
DEVICE T OP(Clip)(T a, T b, T c) { return OP(Minimum)(OP(Maximum)(a, b), c); }
DEVICE T OP(Relu)(T a) { return a > 0 ? a : 0; }
DEVICE T OP(ReluGradient)(T a, T b) { return b > 0 ? a : 0; }
DEVICE T OP(Round)(T a) { return a; }
DEVICE T OP(Floor)(T a) { return a; }
DEVICE T OP(Ceil)(T a) { return a; }
DEVICE T OP(Trunc)(T a) { return a; }

DEVICE bool OP(isMinusOne)(T a) { return OP(isNegative)(a) && OP(Add)(a, 1) == 0; }

// Another kernel reports a divisor of 0. C leaves the quotient of the lowest number and -1 undefined.
DEVICE T OP(Div)(T a, T b) { return b == 0 || OP(isMinusOne)(b) ? OP(Neg)(a) : (T)(a / b); }
DEVICE T OP(Fmod)(T a, T b) { return OP(Sub)(a, OP(Mul)(OP(Div)(a, b), b)); }

DEVICE T OP(Pow)(T a, T b) {
  if (OP(isNegative)(b)) {
    if (a != 1 && !OP(isMinusOne)(a)) return 0;
    b &= 1;
  }
  T result = 1;
  for (; b > 0; b >>= 1) {
    if (b & 1) result = OP(Mul)(result, a);
    a = OP(Mul)(a, a);
  }
  return result;
}
