package parallel

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/consensus"
	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

var groups = bridge.Collective.(interface {
	Expand(ctx context.Context, c *collective.Comm, members int) ([]*collective.Comm, error)
	Duplicate(*collective.Comm) *collective.Comm
	GroupOf(...*collective.Comm) *collective.Group
})

// A spread is a parallel device whose replicas are in several processes.
type spread struct {
	*Device
	processes *collective.Comm
	members   []*collective.Comm

	mu      sync.Mutex
	current *spreadStep
}

// A spreadStep has groups of its own, so that a process which drops out early cannot put the next step out of turn.
type spreadStep struct {
	step        *customdevice.Step
	processes   *collective.Comm
	members     []*collective.Comm
	group       *collective.Group
	collectives int
}

// Join returns a parallel device over the given devices and those that the transport's other members give, as the ranks
// of an MPI job do. It is a collective. The device owns the transport and the devices from then on.
//
// Each process holds some consecutive replicas, and runs the same program: the same steps on the device, one at a time,
// from the same lines and with the same seeds. A step that fails in one process fails in all, and changes no variable in
// any. Reading or printing a handle is local, so one process may do that alone. [Pack] and [Unpack] cover this process's
// components. [Shard] takes the whole batch in every process, and [ShardLocal] this process's rows.
func Join(ctx context.Context, transport collective.Transport, devices []customdevice.Device, options ...Option) (customdevice.Device, error) {
	d, err := New(devices, options...)
	var groupOptions []collective.Option
	if err == nil {
		groupOptions = d.groupOptions
	}
	processes, connectErr := collective.Connect(transport, groupOptions...)
	var members []*collective.Comm
	if err = cmp.Or(err, connectErr); err == nil && d.meetingPlace != nil {
		err = invalid.Argument("a device that spans processes cannot also have components in other processes; use one or the other")
	}
	if err == nil {
		members, err = groups.Expand(ctx, processes, d.replicas)
	}
	if err != nil {
		processes.Leave(err)
		return nil, err
	}
	s := &spread{Device: d, processes: processes, members: members}
	d.spread, d.replicas = s, members[0].Size()
	for i := range d.components {
		d.components[i].start += members[0].Rank()
		d.components[i].stop += members[0].Rank()
	}
	return s, nil
}

// Processes returns this process's member in a group of all those that a device from [Join] spans, for collectives of
// your own. Ask again in each step, and between steps; do not leave it. For any other device it is nil.
func Processes(d customdevice.Device) *collective.Comm { return consensus.Of(d) }

// Span implements [facts.Spread].
func (s *spread) Span() (start, stop, replicas int) {
	return s.members[0].Rank(), s.members[0].Rank() + len(s.members), s.replicas
}

// Processes implements [facts.Spread].
func (s *spread) Processes() *collective.Comm {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current != nil {
		return s.current.processes
	}
	return s.processes
}

// Begin implements [facts.Spread].
func (s *spread) Begin(step *customdevice.Step) (end func(ctx context.Context, what string, err error) error, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current != nil {
		return nil, tensor.Errorf(tensor.FailedPrecondition, "the device spans processes, and so runs one step at a time; let the other Run return first")
	}
	s.current = &spreadStep{step: step, processes: groups.Duplicate(s.processes)}
	for _, member := range s.members {
		s.current.members = append(s.current.members, groups.Duplicate(member))
	}
	s.current.group = groups.GroupOf(s.current.members...)
	return s.end, nil
}

func (s *spread) end(ctx context.Context, what string, err error) error {
	for _, c := range append(s.current.members, s.current.processes) {
		c.Leave(err)
	}
	err = consensus.Agree(ctx, s.processes, "which step they are in", what, err)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.current = nil
	return err
}

// place gives a call its step's group, and an index that leaves out the calls which one process may make alone.
func (s *spread) place(site *customdevice.Site, op string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == nil || s.current.step != site.Step {
		return
	}
	site.Group = s.current.group
	if def, err := customdevice.LookupOp(op); err == nil && def.Collective || op == customdevice.OpCall {
		site.Index = s.current.collectives
		s.current.collectives++
	}
}

// Close is [Device.Close], and also leaves the job.
func (s *spread) Close() error {
	err := s.Device.Close()
	for _, c := range append(slices.Clone(s.members), s.processes) {
		c.Leave(nil)
	}
	return err
}

// ShardLocal is [Shard] for data that holds only this process's rows of a batch, which may be none. On a device that
// does not span processes, those are all of them.
func ShardLocal(s *ops.Scope, data any) ops.Handle {
	if consensus.Of(s.Device()) == nil {
		return Shard(s, data)
	}
	whole, err := tensor.From(data)
	if err == nil && len(whole.Shape()) == 0 {
		err = invalid.Argument("a scalar has no rows to shard; replicate it instead")
	}
	if err != nil {
		return s.Fail(customdevice.OpShard, err)
	}
	var parts []*tensor.Tensor
	start, stop := customdevice.Span(s.Device())
	first := 0
	for _, rows := range even.Parts(whole.Shape()[0], stop-start) {
		part, _ := whole.Rows(first, first+rows) // they add up to all
		parts, first = append(parts, part), first+rows
	}
	return PackReplicas(s, parts...)
}

// checkWhole fails the step unless every process has the same batch, since each takes only its own rows of it.
func checkWhole(s *ops.Scope, data any) {
	processes := consensus.Of(s.Device())
	if processes == nil || s.Err() != nil {
		return
	}
	t, err := tensor.From(data)
	if h, ok := data.(ops.Handle); ok {
		t, err = h.Read(s.Context())
	}
	const about = "the whole batch that parallel.Shard takes (for one process's rows, use parallel.ShardLocal)"
	if err := consensus.Agree(s.Context(), processes, about, consensus.Describe(t), err); err != nil {
		s.Fail(customdevice.OpShard, err)
	}
}

// packedType returns the type that the parts make together with those of the other processes, if there are any.
func packedType(s *ops.Scope, parts []ops.Handle, widths []int) (whole customdevice.Type) {
	processes := consensus.Of(s.Device())
	if processes == nil || s.Err() != nil || len(parts) != len(widths) {
		return whole
	}
	type share struct {
		DType  string
		Shapes []tensor.Shape
	}
	own := share{DType: parts[0].DType().String()}
	for i, part := range parts {
		for replica := range widths[i] {
			own.Shapes = append(own.Shapes, part.Type().ShapeOn(replica))
		}
	}
	shares, err := consensus.Gather(s.Context(), processes, "pack", own, parts[0].Err())
	var shapes []tensor.Shape
	for process, other := range shares {
		if shapes = append(shapes, other.Shapes...); other.DType != own.DType {
			err = invalid.Argument("the parts are %s here and %s in process %d; cast one to the other's type", own.DType, other.DType, process)
		}
	}
	if err != nil {
		s.Fail(customdevice.OpPack, err)
		return whole
	}
	return customdevice.PerDeviceType(parts[0].DType(), shapes)
}
