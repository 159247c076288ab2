package ccl

import (
	"log/slog"
	"time"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
)

const maxGroupSize = 1 << 16

// A Config holds a group's options. It does not change once the group is made.
type Config configFields

type configFields = struct {
	_              [0]func() // not comparable, so that programs carry no code to compare it
	timeout, stall time.Duration
	logger         *slog.Logger
	observer       Observer
	sameLine       bool
	neverSpin      bool
}

// Configure applies a list of collective.Option to the defaults. Their argument has a type that is defined over Config,
// and that no other package can name.
func Configure[C ~configFields, Option ~func(*C)](options []Option) Config {
	c := C(Config{timeout: 10 * time.Minute, stall: 30 * time.Second})
	option.Apply(&c, options)
	return Config(c)
}

// Timeout returns how long a call waits, for members that join the group in another process.
func (c Config) Timeout() time.Duration { return c.timeout }

// Hooked reports whether somebody is told of each call.
func (c Config) Hooked() bool { return c.observer != nil }

// SetTimeout is collective.WithTimeout.
func (c *Config) SetTimeout(timeout time.Duration) { c.timeout = timeout }

// SetStallWarning is collective.WithStallWarning.
func (c *Config) SetStallWarning(after time.Duration, logger *slog.Logger) {
	c.stall, c.logger = after, logger
}

// SetSameLine is collective.WithSameLine.
func (c *Config) SetSameLine() { c.sameLine = true }

// SetHook is collective.WithHook.
func (c *Config) SetHook(h func(rank int, call string, proceed func() error) error) {
	c.observer = nil
	if h != nil {
		c.observer = hook(h)
	}
}

func (c *Config) check(size int) error {
	if size < 1 || size > maxGroupSize {
		return invalid.Argument("a group cannot have %d members; choose from 1 to %d", size, maxGroupSize)
	}
	if c.timeout <= 0 || c.stall <= 0 {
		return invalid.Argument("the timeout is %v and the stall warning comes after %v; both must be positive", c.timeout, c.stall)
	}
	return nil
}

// Shift returns the destinations that move data around a ring, from rank i to rank i+by.
func Shift(size, by int) []int {
	destinations := make([]int, min(max(size, 0), maxGroupSize))
	for rank := range destinations {
		destinations[rank] = (rank + by%size + size) % size
	}
	return destinations
}

func allRanks(size int) []int { return Shift(size, 0) }

// A Group holds the members of one group that are in this process. It does not change once it is made.
type Group struct {
	comms []Comm // by rank; zero for the members that are elsewhere
}

// NewGroup returns a group whose members meet in shared memory.
func NewGroup(size int, config Config) (*Group, error) {
	if err := config.check(size); err != nil {
		return nil, err
	}
	g := &Group{comms: make([]Comm, size)}
	ranks := allRanks(size)
	for rank, m := range newShmBackend(config, size).members {
		g.comms[rank].membership = m.join(rootGroup, ranks, rank, nil)
	}
	return g, nil
}

// GroupOf gathers some members of one group, which may have others elsewhere.
func GroupOf(members ...*Comm) *Group {
	g := &Group{}
	for _, c := range members {
		if c.valid() {
			g.comms = append(g.comms, make([]Comm, max(c.rank+1-len(g.comms), 0))...)
			g.comms[c.rank] = *c
		}
	}
	return g
}

// Member returns the member of the given rank, or nil if there is none here.
func (g *Group) Member(rank int) *Comm {
	if g == nil || rank < 0 || rank >= len(g.comms) || !g.comms[rank].valid() {
		return nil
	}
	return &g.comms[rank]
}
