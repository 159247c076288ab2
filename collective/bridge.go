package collective

import (
	"context"
	"time"

	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/tensor"
)

func init() { bridge.Collective = internals{} }

// internals is what devices need to put a step's members in other processes.
type internals struct{}

func (internals) CheckReduction(r Reduction, dtype tensor.DType) error {
	return ccl.Reduction(r).Check(dtype)
}

func (internals) TimeoutOf(options ...Option) time.Duration { return ccl.Configure(options).Timeout() }

func (internals) GroupOf(members ...*Comm) *Group {
	converted := make([]*ccl.Comm, len(members))
	for i, c := range members {
		converted[i] = (*ccl.Comm)(c)
	}
	return (*Group)(ccl.GroupOf(converted...))
}

func (internals) Duplicate(c *Comm, number uint64) *Comm {
	return (*Comm)((*ccl.Comm)(c).Duplicate(number))
}

func (internals) Expand(ctx context.Context, c *Comm, members int) (converted []*Comm, err error) {
	expanded, err := (*ccl.Comm)(c).Expand(ctx, members)
	for _, member := range expanded {
		converted = append(converted, (*Comm)(member))
	}
	return converted, err
}
