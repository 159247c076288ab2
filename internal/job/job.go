// Package job keeps the processes of a job on one path: what fails in one fails in all, and what one commits all do.
//
// topics.go lists all that they exchange to that end. Each step ends in a vote (vote.go), which compares what it would
// write by lineage (lineage.go), and its claims (claims.go). Besides, the replicas compare the line and the types of each collective when they meet.
package job

import (
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/tensor"
)

// A Job is one process's part in a parallel device whose replicas are in several, all of which run the same steps on it.
type Job struct {
	processes *collective.Comm
	members   []*collective.Comm // this process's replicas, in a group of all
	native    bool               // all replicas have the same library of native collectives

	// Only the current step changes the fields below, or Begin when there is none. Others read current under mu.
	mu       sync.Mutex
	current  *Step
	begun    uint64 // the number of the latest step
	commits  uint64
	alarms   uint64 // made so far; under mu
	diverged error  // why no step can succeed, once a vote has shown that the processes' commits differ
}

// Join returns the job of the processes, of which this one brings the given number of replicas, whose devices have
// the given library of native collectives, or "". All must describe their sharding alike. It is a collective.
func Join(ctx context.Context, processes *collective.Comm, replicas int, library, sharding string) (*Job, error) {
	firstJoin.Do(func() { unmarshal = json.Unmarshal })
	members, err := (*ccl.Comm)(processes).Expand(ctx, replicas)
	if err != nil {
		return nil, err
	}
	j := &Job{processes: processes}
	for _, member := range members {
		j.members = append(j.members, (*collective.Comm)(member))
	}
	libraries, err := Gather(ctx, processes, collectiveLibraries, []byte(library), nil)
	if err == nil {
		err = Agree(ctx, processes, shardingChoice, sharding, nil)
	}
	if err != nil {
		j.Leave()
		return nil, err
	}
	j.native = library != ""
	for _, other := range libraries {
		j.native = j.native && string(other) == library
	}
	return j, nil
}

// A Device is a device that spans processes.
type Device interface{ Job() *Job }

// Of returns the job of a device, or nil if it is all in this process.
func Of(d customdevice.Device) *Job {
	if joined, ok := customdevice.Find[Device](d); ok {
		return joined.Job()
	}
	return nil
}

// Processes returns this process's member in a group of all those of a device: the running step's own, if there is
// one. It is nil if the device is all in this process.
func Processes(d customdevice.Device) *collective.Comm {
	j := Of(d)
	if j == nil {
		return nil
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.current != nil {
		return j.current.processes
	}
	return j.processes
}

// IsFirst reports whether this is the process that does what only one should.
func IsFirst(c *collective.Comm) bool { return Rank(c) == 0 }

// Rank returns this process's, which is 0 if it is the only one.
func Rank(c *collective.Comm) int {
	if c == nil {
		return 0
	}
	return c.Rank()
}

// Aside returns this process's member in a new group of all, for work that goes on beside the steps. All must ask once after
// the same step, and leave it.
func (j *Job) Aside() *collective.Comm {
	j.mu.Lock()
	defer j.mu.Unlock()
	return (*collective.Comm)((*ccl.Comm)(j.processes).Aside(asideGroup(j.begun)))
}

// Span says which of all the replicas are in this process.
func (j *Job) Span() (start, stop, replicas int) {
	first := j.members[0]
	return first.Rank(), first.Rank() + len(j.members), first.Size()
}

// Place gives a call its step's group. One in which the replicas meet also gets an index that leaves out the calls which
// one process may make alone, and its types to compare: each process has worked those out by itself, and most
// collectives move plain bytes.
func (j *Job) Place(site *customdevice.Site, op *customdevice.Op) {
	def, err := customdevice.LookupOp(op.Name)
	meets := err == nil && mayMeet(def)
	if meets {
		site.Signature = signatureOf(op)
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.current == nil || j.current.step != site.Step {
		return
	}
	site.Group = j.current.group
	if meets {
		site.Index = j.current.collectives
		j.current.collectives++
	}
}

func mayMeet(def *customdevice.OpDef) bool { return def.Collective || def.Name == customdevice.OpCall }

func signatureOf(op *customdevice.Op) string {
	checksum := func(d digest.Digest) string {
		return "types and shapes with checksum " + strconv.FormatUint(uint64(d), 16)
	}
	switch {
	case op.Name == customdevice.OpCall:
		return checksum(digest.Collectives(op.Graph()))
	case len(op.Results) == 0:
		return ""
	case len(op.Results) == 1 && !op.Results[0].Ragged():
		return op.Results[0].String()
	}
	return checksum(digest.Types(op.Results...))
}

// Leave ends this process's part in the job. If its last meeting with the others has failed, that is the cause: they may have
// got through it, and would take this process for one that makes too few calls.
func (j *Job) Leave() {
	cause := (*ccl.Comm)(j.processes).LastFailure()
	for _, c := range append(slices.Clone(j.members), j.processes) {
		c.Leave(cause)
	}
}

// Rows are one process's part of a batch, for parallel.ShardLocal from a caller that knows the shapes of all parts.
type Rows struct {
	Own   *tensor.Tensor
	Whole customdevice.Type
}
