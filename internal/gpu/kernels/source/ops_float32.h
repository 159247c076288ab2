// The float32 ops that go by way of float64 for some arguments.

DEVICE T OP(Sin)(T a) { return fabs(a) <= 25000 ? OP(nearSin)(a) : (T)sin64(a); }
DEVICE T OP(Cos)(T a) { return fabs(a) <= 25000 ? OP(nearCos)(a) : (T)cos64(a); }
