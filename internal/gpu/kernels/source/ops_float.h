// The elementwise ops of both float types that asmgen has no formula for. See kernel/math.go.

DEVICE T OP(Pow)(T a, T b) {
  if (b == 1) return a;
  if (b == 2) return a * a;
  if (b == 3) return a * a * a;
  if (b == -1) return 1 / a;
  if (b == (T)0.5 && a > 0) return sqrt(a);
  if (b == (T)-0.5 && a > 0) return 1 / sqrt(a);
  return (T)signed_power(a, b, sizeof(T) == 4);
}

// Both dialects promise that fmod is exact.
DEVICE T OP(Fmod)(T a, T b) { return copysign(fmod(a, b), a); }
