package gpu

import (
	"errors"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/launcher"
)

// Replicas returns a device for each of so many replicas, from this process's share of a machine's GPUs. If those are
// fewer, neighbours are the same device.
func Replicas(count, gpus int, open func(index int) (customdevice.Device, error)) (replicas []customdevice.Device, err error) {
	if count < 1 {
		return nil, invalid.Argument("%d devices were asked for; ask for at least 1", count)
	}
	own := launcher.Detect().Share(gpus)
	own = own[:min(count, len(own))]
	for i, times := range even.Parts(count, len(own)) {
		d, err := open(own[i])
		if err != nil {
			for _, opened := range replicas {
				err = errors.Join(err, opened.Close())
			}
			return nil, err
		}
		for range times {
			replicas = append(replicas, d)
		}
	}
	return replicas, nil
}
