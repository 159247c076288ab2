package parallel

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/consensus"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

var groups = bridge.Collective.(interface {
	Expand(ctx context.Context, c *collective.Comm, members int) ([]*collective.Comm, error)
	Duplicate(c *collective.Comm, number uint64) *collective.Comm
	GroupOf(...*collective.Comm) *collective.Group
})

// A spread is a parallel device whose replicas are in several processes.
type spread struct {
	*Device
	processes *collective.Comm
	members   []*collective.Comm

	// Only the current step changes the fields below, or Begin when there is none.
	mu       sync.Mutex
	current  *jointStep
	begun    uint64 // the number of the latest step
	commits  uint64
	diverged error // why no step can succeed, once a vote has shown that the processes' commits differ
}

// Join returns a parallel device over the given devices and those that the transport's other members give, as the ranks
// of an MPI job do. It is a collective. The device owns the transport and the devices from then on.
//
// Each process holds some consecutive replicas, and runs the same program: the same steps on the device, one at a time,
// from the same lines and with the same seeds. A step that fails in one process fails in all, and changes no variable in
// any; so does one that would give a mirrored variable different values. If the vote that ends a step reaches only some
// processes, the step fails in the others, and every later one fails in all.
//
// Reading or printing a handle is local, so one process may do that alone. [Pack] and [Unpack] cover this process's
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

// Execute is [Device.Execute], and has the replicas compare the types of a collective when they meet. Each process has
// worked those out by itself, and most collectives move plain bytes.
func (s *spread) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	switch {
	case op.Name == customdevice.OpCall:
		site.Signature = describeTypes(digest.Collectives(op.Graph()))
	case !isCollective(op.Name):
	case len(op.Results) == 1 && !op.Results[0].Ragged():
		site.Signature = op.Results[0].String()
	case len(op.Results) > 0:
		site.Signature = describeTypes(digest.Types(op.Results...))
	}
	return s.Device.Execute(ctx, site, op, operands)
}

func describeTypes(d digest.Digest) string {
	return "types and shapes with checksum " + strconv.FormatUint(uint64(d), 16)
}

func isCollective(op string) bool {
	def, err := customdevice.LookupOp(op)
	return err == nil && def.Collective
}

// place gives a call its step's group, and an index that leaves out the calls which one process may make alone.
func (s *spread) place(site *customdevice.Site, op string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == nil || s.current.step != site.Step {
		return
	}
	site.Group = s.current.group
	if isCollective(op) || op == customdevice.OpCall {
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
