package ops

// RMSNorm returns x / √(mean(x²) + epsilon) · weight. The mean is along the last axis, and the weight is a vector of that length.
func RMSNorm(s *Scope, x, weight Handle, epsilon float64) Handle {
	return apply(s, "RMSNorm", attrs{"epsilon": epsilon}, x, weight)
}

// LayerNorm returns (x - mean(x)) / √(variance(x) + epsilon) · weight + bias, along the last axis. The bias may be the zero Handle.
func LayerNorm(s *Scope, x, weight, bias Handle, epsilon float64) Handle {
	if bias.IsZero() {
		bias = FillLike(s, weight, 0)
	}
	return apply(s, "LayerNorm", attrs{"epsilon": epsilon}, x, weight, bias)
}
