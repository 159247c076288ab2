// The float64 functions and activations. See kernel/ops.go and kernel/activations.go.

DEVICE T OP(Exp)(T a) { return exp64(a); }
DEVICE T OP(Expm1)(T a) { return expm1_64(a); }
DEVICE T OP(Log)(T a) { return log64(a); }
DEVICE T OP(Log1p)(T a) { return log1p64(a); }
DEVICE T OP(Tanh)(T a) { return tanh64(a); }
DEVICE T OP(Erf)(T a) { return erf64(a); }
DEVICE T OP(Softplus)(T a) { return softplus64(a); }
DEVICE T OP(Sin)(T a) { return sin64(a); }
DEVICE T OP(Cos)(T a) { return cos64(a); }
DEVICE T OP(expBelow)(T a, T b) { return exp64(a - b); }

DEVICE T OP(Sigmoid)(T a) {
  const T e = exp64(-fabs(a));
  return (a < 0 ? e : 1) / (1 + e);
}

#define GATE_LINEAR 0x1.9884533d43651p+0

DEVICE T cubic_gate(T x) { return OP(Sigmoid)(x * (x * x * 0x1.2444f2a4d8b4bp-4 + GATE_LINEAR)); }
DEVICE T normal_gate(T x) { return erf64(x * ROOT_HALF) * 0.5 + 0.5; }

#define GATED(name, gate, density)                \
  DEVICE T OP(name)(T a) {                        \
    const T x = a < -800 ? -800 : a;              \
    return x * gate(x);                           \
  }                                               \
  DEVICE T OP(name##Gradient)(T a, T b) {         \
    const T x = within(b, -800, 800), value = gate(x); \
    return a * (value + x * (density));           \
  }

GATED(Silu, OP(Sigmoid), value * (1 - value))
GATED(GeluTanh, cubic_gate, value * (1 - value) * (x * x * 0x1.b6676bf7450fp-3 + GATE_LINEAR))
GATED(Gelu, normal_gate, exp64(x * x * -0.5) * 0x1.9884533d43651p-2)
