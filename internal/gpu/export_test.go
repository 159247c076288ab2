package gpu

import "github.com/lockstep/lockstep/internal/gpu/backend"

// Driver returns the device's own.
func (d *Device) Driver() backend.Driver { return d.driver }

// InUse returns the bytes that are in use for anything but constants.
func (d *Device) InUse() int64 {
	p := &d.memory
	p.mu.Lock()
	defer p.mu.Unlock()
	live := p.inUse
	for _, memory := range p.constants {
		if b := p.blocks[memory]; b.references == 1 {
			live -= b.size
		}
	}
	return live
}
