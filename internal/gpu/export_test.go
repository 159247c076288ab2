package gpu

import "github.com/lockstep/lockstep/internal/gpu/backend"

// Driver returns the device's own.
func (d *Device) Driver() backend.Driver { return d.driver }
