package customdevice

import (
	"fmt"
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

// Add registers the devices under their names: all of them or, if a name is taken or is none that [ParseName]
// reads, none.
func (r *Registry) Add(devices ...Device) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	taken := map[Name]bool{}
	for _, d := range r.devices {
		taken[d.Name().canonical()] = true
	}
	for _, d := range devices {
		if err := checkUsable(d); err != nil {
			return err
		}
		name, err := ParseName(d.Name().String())
		if err != nil {
			return fmt.Errorf("the device could never be found: %w", err)
		}
		if taken[name] {
			return tensor.Errorf(tensor.AlreadyExists, "a device named %v is already registered; give the new one another name", name)
		}
		taken[name] = true
	}
	r.devices = append(r.devices, devices...)
	return nil
}

// Lookup returns the device of the given name, full or short.
func (r *Registry) Lookup(name string) (Device, error) {
	parsed, err := ParseName(name)
	if err != nil {
		return nil, err
	}
	devices := r.Devices()
	for _, d := range devices {
		if d.Name().canonical() == parsed {
			return d, nil
		}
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
