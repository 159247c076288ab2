package customdevice

import (
	"slices"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/tensor"
)

// A Registry finds devices by name. Its zero value is empty, and it is safe for concurrent use.
// It does not close its devices.
type Registry struct {
	mu      sync.Mutex
	devices []Device
}

// Add registers the devices under their names: all of them or, if a name is taken, none.
func (r *Registry) Add(devices ...Device) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := slices.Clone(r.devices)
	for _, d := range devices {
		if err := checkUsable(d); err != nil {
			return err
		}
		if indexOfName(all, d.Name()) >= 0 {
			return tensor.Errorf(tensor.AlreadyExists, "a device named %v is already registered; give the new one another name", d.Name())
		}
		all = append(all, d)
	}
	r.devices = all
	return nil
}

// Lookup returns the device of the given name, full or short.
func (r *Registry) Lookup(name string) (Device, error) {
	parsed, err := ParseName(name)
	if err != nil {
		return nil, err
	}
	devices := r.Devices()
	if i := indexOfName(devices, parsed); i >= 0 {
		return devices[i], nil
	}
	known := make([]string, len(devices))
	for i, d := range devices {
		known[i] = d.Name().brief()
	}
	return nil, tensor.Errorf(tensor.NotFound, "no device is named %s; the known ones are [%s]", parsed.brief(), strings.Join(known, ", "))
}

// Devices returns the devices in the order they were added.
func (r *Registry) Devices() []Device {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.devices)
}

func indexOfName(devices []Device, name Name) int {
	return slices.IndexFunc(devices, func(d Device) bool { return d.Name() == name })
}
