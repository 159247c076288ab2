// The elementwise ops that are written alike for floats and integers.

DEVICE T OP(Remainder)(T a, T b) {
  const T rest = OP(Fmod)(a, b);
  return rest != 0 && (rest > 0) != (b > 0) ? OP(Add)(rest, b) : rest;
}

// fold combines two terms of a reduction.
DEVICE T OP(fold)(int op, T a, T b) {
  if (op == SUM) return OP(Add)(a, b);
  if (op == PRODUCT) return OP(Mul)(a, b);
  return op == LARGEST ? OP(Maximum)(a, b) : OP(Minimum)(a, b);
}
