package parallel

import (
	"cmp"
	"context"
	"fmt"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A joined is a parallel device whose replicas are in several processes.
type joined struct{ *Device }

// Join returns a parallel device over the given devices and those that the transport's other members give, as the ranks
// of a TCP or MPI job do. It is a collective. The device owns the transport and the devices from then on.
//
// Each process holds some consecutive replicas, and runs the same program: the same steps on the device, one at a time,
// from the same lines and with the same seeds. A step that fails in one process fails in all, and changes no variable in
// any; so does one that would give a mirrored variable different values. If the vote that ends a step reaches only some
// processes, the step fails in the others, and every later one fails in all.
//
// Printing a handle is local, so one process may do that alone. So is reading one, except as [WithSharding] says. [Pack] and
// [Unpack] cover this process's components. [Shard] takes the whole batch in every process, and [ShardLocal] this
// process's rows.
func Join(ctx context.Context, transport collective.Transport, devices []customdevice.Device, options ...Option) (customdevice.Device, error) {
	d, err := New(devices, options...)
	var groupOptions []collective.Option
	if err == nil {
		groupOptions = d.groupOptions
	}
	processes, connectErr := collective.Connect(transport, groupOptions...)
	err = cmp.Or(err, connectErr)
	if err == nil && d.rendezvous != nil {
		err = invalid.Argument("a device that spans processes cannot also have components in other processes; use one or the other")
	}
	if err == nil {
		d.job, err = job.Join(ctx, processes, d.replicas, d.library, d.sharding())
	}
	if err != nil {
		processes.Leave(err)
		return nil, err
	}
	first, _, replicas := d.job.Span()
	d.replicas = replicas
	for i := range d.components {
		d.components[i].start += first
		d.components[i].stop += first
	}
	d.unite()
	j := &joined{d}
	d.offerShortcuts(j)
	return j, nil
}

// sharding says which variables the device shards.
func (d *Device) sharding() string {
	switch d.shardsFrom {
	case 0:
		return "none"
	case 1:
		return "all"
	}
	return fmt.Sprintf("those from %d bytes", d.shardsFrom)
}

// Processes returns this process's member in a group of all those that a device from [Join] spans, for collectives of
// your own. Ask again in each step, and between steps; do not leave it. For any other device it is nil.
func Processes(d customdevice.Device) *collective.Comm { return job.Processes(d) }

// Job implements [job.Device].
func (j *joined) Job() *job.Job { return j.job }

// Span is what [customdevice.Span] and [customdevice.Replicas] ask.
func (j *joined) Span() (start, stop, replicas int) { return j.job.Span() }

// Close is [Device.Close], and also leaves the job.
func (j *joined) Close() error {
	err := j.Device.Close()
	j.job.Leave()
	return err
}

// ShardLocal is [Shard] for data that holds only this process's rows of a batch, which may be none. On a device that
// does not span processes, those are all of them.
func ShardLocal(s *ops.Scope, data any) ops.Handle {
	if job.Processes(s.Device()) == nil {
		return Shard(s, data)
	}
	known, isKnown := data.(job.Rows)
	if isKnown {
		data = known.Own
	}
	own, err := tensor.From(data)
	if err == nil && len(own.Shape()) == 0 {
		err = invalid.Argument("a scalar has no rows to shard; replicate it instead")
	}
	if err != nil {
		return s.Fail(customdevice.OpShard, err)
	}
	var parts []*tensor.Tensor
	start, stop := customdevice.Span(s.Device())
	first := 0
	for _, rows := range even.Parts(own.Shape()[0], stop-start) {
		part, _ := own.Rows(first, first+rows) // they add up to all
		parts, first = append(parts, part), first+rows
	}
	return packReplicas(s, parts, known.Whole)
}

// checkWhole fails the step unless every process has the same batch, since each takes only its own rows of it.
func checkWhole(s *ops.Scope, data any) {
	j := job.Of(s.Device())
	if j == nil || s.Err() != nil {
		return
	}
	t, err := tensor.From(data)
	if h, ok := data.(ops.Handle); ok {
		t, err = h.Read(s.Context())
	}
	if err != nil {
		s.Fail(customdevice.OpShard, err)
		return
	}
	j.Claim(job.WholeBatch, job.Describe(t))
}

// packedType returns the type that the parts make together with those of the other processes, if there are any.
func packedType(s *ops.Scope, parts []ops.Handle, widths []int) (whole customdevice.Type) {
	processes := job.Processes(s.Device())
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
	shares, err := job.Gather(s.Context(), processes, job.PartShapes, own, parts[0].Err())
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
