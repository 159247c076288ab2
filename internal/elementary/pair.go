package elementary

// A pair is a number of twice a float64's precision: high is the nearest float64, and low what remains.
type pair struct{ high, low float64 }

// exactSum is Knuth's two-sum.
func exactSum(a, b float64) pair {
	sum := a + b
	fromB := sum - a
	return pair{sum, (a - (sum - fromB)) + (b - fromB)}
}

// exactProduct is Dekker's, for factors below 2⁹⁹⁶.
func exactProduct(a, b float64) pair {
	aHigh, aLow := halves(a)
	bHigh, bLow := halves(b)
	product := float64(a * b)
	return pair{product, float64(aHigh*bHigh) - product + float64(aHigh*bLow) + float64(aLow*bHigh) + float64(aLow*bLow)}
}

// halves cuts a into two numbers of 26 bits, whose products are exact.
func halves(a float64) (high, low float64) {
	spread := float64(a * (1<<27 + 1))
	high = spread - (spread - a)
	return high, a - high
}

func (p pair) plus(q pair) pair {
	sum := exactSum(p.high, q.high)
	return exactSum(sum.high, sum.low+p.low+q.low)
}

func (p pair) times(q pair) pair {
	product := exactProduct(p.high, q.high)
	return exactSum(product.high, product.low+float64(p.high*q.low)+float64(p.low*q.high))
}

func quotient(a float64, b pair) pair {
	first := a / b.high
	back := b.times(pair{high: first})
	return exactSum(first, (a-back.high-back.low)/b.high)
}
