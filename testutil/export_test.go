package testutil

import (
	"context"
	"sync"

	"github.com/lockstep/lockstep/collective"
)

// SimulatedTransports starts a cluster's network in the caller's bubble, for a test that needs all its ends at once.
func SimulatedTransports(ctx context.Context, cluster Cluster) (transports []collective.Transport, stop func()) {
	n := newNetwork(&cluster)
	for _, t := range n.transports {
		transports = append(transports, t)
	}
	ctx, cancel := context.WithCancel(ctx)
	var carrying sync.WaitGroup
	carrying.Go(func() { n.run(ctx) })
	return transports, func() {
		cancel()
		carrying.Wait()
	}
}
