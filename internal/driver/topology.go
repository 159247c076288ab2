package driver

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/shard"
)

// Widths returns the number of replicas in each of d's components, or nil for a plain device.
func Widths(d customdevice.Device) []int {
	topology, ok := customdevice.Find[customdevice.Topology](d)
	if !ok {
		return nil
	}
	components := topology.Components()
	widths := make([]int, len(components))
	for i, component := range components {
		widths[i] = customdevice.Replicas(component)
	}
	return widths
}

// PackAttrs returns the attributes of Pack and Unpack on a device. Only to pack on one that spans processes do they
// need the type of the whole value.
func PackAttrs(d customdevice.Device, whole customdevice.Type) customdevice.Attrs {
	first, stop := customdevice.Span(d)
	shapes := []int{}
	for replica, replicas := 0, customdevice.Replicas(d); whole.DType != 0 && stop-first < replicas && replica < replicas; replica++ {
		shapes = append(append(shapes, len(whole.ShapeOn(replica))), whole.ShapeOn(replica)...)
	}
	return customdevice.Attrs{"widths": Widths(d), "first": first, "shapes": shapes}
}

// SameTask reports whether the two devices are in one task.
func SameTask(n, other customdevice.Name) bool {
	return n.Job == other.Job && n.Replica == other.Replica && n.Task == other.Task
}

// CollectiveLibrary returns the one that all of d's leaves in this process name, or else "".
func CollectiveLibrary(d customdevice.Device) (library string) {
	for i, leaf := range customdevice.Leaves(d) {
		native, ok := customdevice.Find[customdevice.NativeCollectives](leaf)
		_, remote := customdevice.Find[Rendezvous](leaf)
		if !ok || remote || i > 0 && native.CollectiveLibrary() != library {
			return ""
		}
		library = native.CollectiveLibrary()
	}
	return library
}

// Shards reports whether a device divides the variables of a type among its replicas.
func Shards(d customdevice.Device, t customdevice.Type) bool {
	if t.Kind != customdevice.Mirrored || !shard.Divisible(t.Shape()) {
		return false
	}
	for beneath := d; beneath != nil; beneath = customdevice.Unwrap(beneath) {
		if least := shortcutsOf(beneath).ShardsFrom; least > 0 {
			return t.Len(1)*t.DType.Size() >= least && customdevice.Replicas(d) > 1
		}
	}
	return false
}
