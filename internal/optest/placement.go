package optest

import "github.com/lockstep/lockstep/tensor"

func placementOps() []*Op {
	return []*Op{
		identity("Alias", nil),
		identity("StopGradient", nil),
		identity("Vary", nil),
		{
			Name: "DeviceIndex", ReadsRank: true, readsNoFloats: true,
			reference: one(func(c call) Array { return fill(tensor.Int32, nil, float64(c.replica)) }),
			cases:     func(l *caseList) { l.add(nil, Exact) },
		},
		{Name: "Transfer", forwards: true},
		{Name: "Pack", forwards: true},
		{Name: "Unpack", forwards: true},
		{Name: "Unwrap", forwards: true, NoGradientRule: true},
		{Name: "Shard", forwards: true, NoGradientRule: true},
		{Name: "Call", forwards: true, HasEffect: true, NoGradientRule: true},
	}
}

// identity is the entry of an op whose result is its operand.
func identity(name string, attributes attrs) *Op {
	return &Op{
		Name: name, reference: firstOperand,
		cases:    func(l *caseList) { l.add(attributes.Clone(), Exact, extremesOf(2, 9)) },
		extremes: func(l *extremeList) { l.add(attributes.Clone(), signed(l.few)) },
	}
}
