package train

import (
	"context"
	"iter"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A batch is this process's share of a step's examples.
type batch struct {
	dataset.Batch
	examples int     // in all processes
	offers   []offer // of each
	filler   bool    // this process has run out
}

// An offer is what a process says of its next batch. Most processes of a job say the same, which is decoded once.
type offer struct {
	Rows     int
	Passed   int // the examples by which its cursor moves on
	Replicas int
	Partial  bool `json:",omitempty"`
	Lossy    bool `json:",omitempty"`
	Done     bool `json:",omitempty"`
	DTypes   []tensor.DType
	Shapes   []tensor.Shape // of a row
	Padded   []int          `json:",omitempty"` // the fields whose rows may be made longer

	// In place of a batch, it may end the job.
	Pauses  bool        `json:",omitempty"` // to save, or at the job's last step
	Stops   bool        `json:",omitempty"`
	Code    tensor.Code `json:",omitempty"`
	Failure string      `json:",omitempty"`

	start int // of its replicas
}

func (o offer) stop() int { return o.start + o.Replicas }

// epochOf yields a source's batches. Across processes, it fails in all if it fails in one, and gives one that has run
// out empty batches until all have. If another process ends the job, the error is an ending.
func epochOf(ctx context.Context, device customdevice.Device, about jobs.Topic, data dataset.Source, from dataset.Cursor) iter.Seq2[batch, error] {
	return func(yield func(batch, error) bool) {
		processes := jobs.Processes(device)
		share := func(own dataset.Batch, done bool, err error) (more bool) {
			if err == nil && !done {
				err = checkBatch(own, processes != nil)
			}
			o := offerOf(own, done || err != nil)
			o.Passed, from = own.Next.Examples-from.Examples, own.Next
			if processes != nil {
				start, stop := customdevice.Span(device)
				o.Replicas = stop - start
			}
			offers, err := jobs.Tally(ctx, processes, about, o, err)
			if end := endOf(offers); end != nil {
				err = ending{end}
			} else if offers == nil {
				err = outOfTouch{err}
			}
			if err == nil && !slices.ContainsFunc(offers, func(o offer) bool { return !o.Done }) {
				return false
			}
			var b batch
			if err == nil {
				b, err = combined(own, done, offers)
			}
			return yield(b, err) && err == nil
		}
		epoch := data.Epoch(ctx, from)
		if processes != nil {
			epoch = apart(epoch)
		}
		for own, err := range epoch {
			if !share(own, false, err) {
				return
			}
		}
		for share(dataset.Batch{Next: from}, true, ctx.Err()) { // until all are done
		}
	}
}

func offerOf(b dataset.Batch, done bool) offer {
	o := offer{Rows: b.Len(), Partial: b.Partial, Lossy: b.Lossy, Done: done}
	for i := 0; !done && i < len(b.Fields); i++ {
		o.DTypes, o.Shapes = append(o.DTypes, b.Fields[i].DType()), append(o.Shapes, b.Fields[i].Shape()[1:])
		if b.Padding != nil && b.Padding[i] != nil {
			o.Padded = append(o.Padded, i)
		}
	}
	return o
}

func combined(own dataset.Batch, done bool, offers []offer) (batch, error) {
	b, model := batch{Batch: own, offers: offers, filler: done}, offers[slices.IndexFunc(offers, func(o offer) bool { return !o.Done })]
	for process, o := range offers {
		if o.Done && !model.Partial || !o.Done && (o.Partial != model.Partial || len(o.DTypes) != len(model.DTypes)) {
			return b, invalid.Argument("process %d has another kind of batch than the others, or none; give all the whole data, or each its own with dataset.WithPartition or dataset.WithLocalData", process)
		}
		if model.Partial && !o.Done && !slices.Equal(o.DTypes, model.DTypes) {
			return b, invalid.Argument("the fields are %v in process %d, and %v in another; cast them to the same types", o.DTypes, process, model.DTypes)
		}
		if o.Done {
			offers[process].Shapes = model.Shapes
		}
		if process > 0 {
			offers[process].start = offers[process-1].stop()
		}
		b.examples, b.Lossy = b.examples+o.Rows, b.Lossy || o.Lossy
	}
	if b.Partial = model.Partial; !b.Partial {
		b.examples = own.Len()
	}
	if b.examples == 0 {
		return b, invalid.Argument("the batch has no examples")
	}
	if b.Partial && len(offers) > 1 {
		if err := agreeOnLengths(offers, model); err != nil {
			return b, err
		}
		if err := b.padTo(model); err != nil {
			return b, err
		}
	}
	for i := 0; done && i < len(model.DTypes); i++ {
		empty, err := tensor.Zeros(model.DTypes[i], slices.Concat([]int{0}, model.Shapes[i])...)
		if err != nil {
			return b, err
		}
		b.Fields = append(b.Fields, empty)
	}
	return b, nil
}

func checkBatch(b dataset.Batch, spansProcesses bool) error {
	if b.Partial && !spansProcesses {
		return invalid.Argument("the batch holds only one process's rows, but the device has all the replicas; leave out dataset.WithPartition or dataset.WithLocalData")
	}
	if len(b.Fields) == 0 {
		return invalid.Argument("the batch has no fields")
	}
	for i, field := range b.Fields {
		if shape := field.Shape(); len(shape) == 0 || shape[0] != b.Len() {
			return invalid.Argument("field %d has shape %v, but field 0 has %d rows; a batch has one for each example", i, shape, b.Len())
		}
	}
	return checkPadding(b.Fields, b.Padding)
}

// shard returns the batch's fields on the scope's device.
func (b batch) shard(s *ops.Scope) []ops.Handle {
	whole := part{last: b.Len()}
	for _, o := range b.offers {
		whole.rows = append(whole.rows, o.Rows)
	}
	return b.shardPart(s, whole)
}

// shardPart is shard for one micro-batch.
func (b batch) shardPart(s *ops.Scope, p part) (fields []ops.Handle) {
	for i, field := range b.Fields {
		rows, _ := field.Rows(p.first, p.last) // checkBatch has seen that they are there
		if b.Partial {
			fields = append(fields, parallel.ShardLocal(s, jobs.Rows{Own: rows, Whole: b.typeOf(i, p)}))
		} else {
			fields = append(fields, parallel.Shard(s, rows))
		}
	}
	return fields
}

// typeOf works out that of a field's part from the offers, so that the processes need not meet again.
func (b batch) typeOf(field int, p part) customdevice.Type {
	shapes := make([]tensor.Shape, 0, b.replicas())
	for process, o := range b.offers {
		for _, rows := range even.Parts(p.rows[process], o.Replicas) {
			shapes = append(shapes, slices.Concat(tensor.Shape{rows}, o.Shapes[field]))
		}
	}
	return customdevice.PerDeviceType(b.Fields[field].DType(), shapes)
}

// steady returns the context for steps. Across processes it never ends, so that they all stop between the same two.
func steady(ctx context.Context, device customdevice.Device) context.Context {
	if jobs.Processes(device) != nil {
		return context.WithoutCancel(ctx)
	}
	return ctx
}
