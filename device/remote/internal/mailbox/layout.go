package mailbox

import (
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
)

// Endpoints returns, for the transport of a group, the endpoint that each member has, and the place of each endpoint.
func Endpoints(description *protocol.Group) (owners, places []int) {
	counting := func(n int) []int { return collective.Shift(n, 0) }
	members := make([]int, len(description.Members))
	for rank, place := range description.Members {
		members[rank] = int(place)
	}
	if description.ByPlace {
		return members, counting(len(description.Places))
	}
	return counting(len(description.Members)), members
}

// Identities returns the identity of each of the given places.
func Identities(description *protocol.Group, places []int) []string {
	all, identities := make([]string, len(description.Places)), make([]string, len(places))
	for i, place := range description.Places {
		all[i] = string(place.GetIdentity())
	}
	for endpoint, place := range places {
		identities[endpoint] = all[place]
	}
	return identities
}
