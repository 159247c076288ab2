package ir

// A Value is an operand or a result, as an [Emitter] knows it. The zero Value stands for a gradient that does not exist.
type Value struct {
	Type
	Ref any // the emitter's own
}

// An Emitter takes the ops of a decomposition or of a gradient. After a failure it runs nothing more, and goes on
// returning values, so that its callers need not check; whoever made it reports the cause.
type Emitter interface {
	// Emit applies an op with the given number of results. Nobody may change the attributes afterwards.
	Emit(results int, op string, attrs Attrs, operands ...Value) []Value
}

// Devices tells where values live, for the gradients of the ops that move them between replicas and devices.
type Devices interface {
	// Replicas counts those of the value's device.
	Replicas(v Value) int
	// Together reports whether two values are on one device.
	Together(a, b Value) bool
	// On returns an emitter for the value's device.
	On(v Value) Emitter
	// CopyTo returns x on the device of like.
	CopyTo(x, like Value) Value
	// PackLike makes one value like the given one from a part on each component of its device.
	PackLike(parts []Value, like Value) Value
}
