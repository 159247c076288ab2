package customdevice

// Topology is the optional interface of a device that runs each op on several others.
type Topology interface {
	// Components returns the devices in this process, in order. The caller must not change the slice.
	Components() []Device
}

// Queueing is the optional interface of a device whose Execute may return before the op has run.
type Queueing interface {
	// Queues reports whether it does.
	Queues() bool
}

func queues(d Device) bool {
	queueing, ok := Find[Queueing](d)
	return ok && queueing.Queues()
}

// Unwrap returns the device that d wraps, if d has a method Unwrap() Device, and nil otherwise.
func Unwrap(d Device) Device {
	if wrapper, ok := d.(interface{ Unwrap() Device }); ok {
		return wrapper.Unwrap()
	}
	return nil
}

// Find returns the first device that is a T, among d and those beneath it by [Unwrap].
func Find[T any](d Device) (found T, ok bool) {
	for ; d != nil && !ok; d = Unwrap(d) {
		found, ok = d.(T)
	}
	return found, ok
}

// joined is the part of a device that spans processes which the functions here need.
type joined interface {
	Span() (start, stop, replicas int)
}

// Replicas returns how many leaf devices run each of d's ops, in all processes. A plain device is one replica.
func Replicas(d Device) (total int) {
	if joined, ok := Find[joined](d); ok {
		_, _, total = joined.Span()
	} else if topology, ok := Find[Topology](d); ok {
		for _, component := range topology.Components() {
			total += Replicas(component)
		}
	}
	return max(total, 1)
}

// Span returns those of d's replicas that this process holds: all, unless d is from parallel.Join.
func Span(d Device) (start, stop int) {
	if joined, ok := Find[joined](d); ok {
		start, stop, _ = joined.Span()
		return start, stop
	}
	return 0, Replicas(d)
}

// Leaves returns the device of each replica that this process holds.
func Leaves(d Device) (leaves []Device) {
	topology, ok := Find[Topology](d)
	if !ok {
		return []Device{d}
	}
	for _, component := range topology.Components() {
		leaves = append(leaves, Leaves(component)...)
	}
	return leaves
}
