package ccl

// A Path says how far a member has got in choosing between a device's own collective and the host's.
type Path uint8

// The paths.
const (
	AlwaysHost     Path = iota // the group has no choice, and does not vote
	Undecided                  // the next collective op begins with a vote
	DecidedForHost             // that vote has been held, and the host's kernel has yet to begin
)

// Path returns the member's, which is AlwaysHost for no member.
func (c *Comm) Path() Path {
	if !c.valid() {
		return AlwaysHost
	}
	return c.path
}

// SetPath is for whoever makes the member's next call.
func (c *Comm) SetPath(p Path) { c.path = p }

// HoldVotes has the members of a group that is not yet in use vote on the path of each collective op.
func (g *Group) HoldVotes() {
	for i := range g.comms {
		if c := &g.comms[i]; c.valid() && c.Size() > 1 {
			c.path = Undecided
		}
	}
}
