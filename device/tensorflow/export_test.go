package tensorflow

import (
	"maps"
	"slices"
)

// Mapped lists the ops that have a translation.
func Mapped() []string { return slices.Sorted(maps.Keys(translations)) }

// LiveHandles counts TensorFlow's handles that have been made and not deleted.
func LiveHandles() int64 {
	l, _ := load("") // the test has opened a device
	return l.handles.Load()
}
