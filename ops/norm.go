package ops

// RMSNorm divides x by the root of epsilon plus its mean square along the last axis, and multiplies it by a vector of weights.
func RMSNorm(s *Scope, x, weight Handle, epsilon float64) Handle {
	return apply(s, "RMSNorm", attrs{"epsilon": epsilon}, x, weight)
}

// LayerNorm is [RMSNorm] of x less its mean along the last axis, plus a bias, which may be the zero Handle.
func LayerNorm(s *Scope, x, weight, bias Handle, epsilon float64) Handle {
	if bias.IsZero() {
		bias = FillLike(s, weight, 0)
	}
	return apply(s, "LayerNorm", attrs{"epsilon": epsilon}, x, weight, bias)
}
