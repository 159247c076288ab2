package mailbox

import (
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
)

// Endpoints returns, for the transport of a group, the end that each member has, and the place of each end.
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

// Identities returns that of each of the given places.
func Identities(description *protocol.Group, places []int) []string {
	all, identities := make([]string, len(description.Places)), make([]string, len(places))
	for i, place := range description.Places {
		all[i] = string(place.GetIdentity())
	}
	for end, place := range places {
		identities[end] = all[place]
	}
	return identities
}
