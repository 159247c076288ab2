package testutil

import (
	"context"

	"github.com/lockstep/lockstep/collective"
)

// SimulatedTransports starts a cluster's network in the caller's bubble, for a test that needs all its ends at once.
func SimulatedTransports(ctx context.Context, cluster Cluster) (transports []collective.Transport, stop func()) {
	s, stop := startScheduler(ctx)
	for _, t := range newNetwork(s, &cluster, nil).transports {
		transports = append(transports, t)
	}
	return transports, stop
}
