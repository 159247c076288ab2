package testutil

import (
	"fmt"
	"time"
)

// Faults is a set of the kinds of fault that [CheckRecovery] injects. Join kinds with |, or write ^TornWrites for all
// but one.
type Faults uint64

// The kinds of fault.
const (
	Crashes        Faults = 1 << iota // a rank is killed, or its machine falls silent
	Pauses                            // a rank stands still, for up to an hour
	Partitions                        // a rank or one link is cut off, in one direction or both, for up to an hour
	Restarts                          // the launcher cancels the ranks' contexts, as on SIGTERM, and kills them after a grace period
	StoreFailures                     // calls to the store fail; a write may fail after it has taken effect
	StoreLags                         // a call to the store takes up to an hour, or listings leave out new files
	StoreCuts                         // a write or a download is cut half-way
	TornWrites                        // a rank is killed during a write and leaves half a file, which a correct store never does
	DeviceFailures                    // an op of a [Rank.Device] fails, before it has run or after

	lastFault = DeviceFailures
)

// A trigger is what a fault counts, to strike at the nth.
type trigger int

const (
	atEvent trigger = iota // a message arrives, or the store is called
	atStoreWrite
	atStoreRead
	atStoreListing
	atOp
)

func (t trigger) String() string {
	return [...]string{"event", "change to the store", "download", "listing", "op"}[t]
}

// A counter counts one trigger in an attempt. Only ops are counted by rank and device.
type counter struct {
	trigger      trigger
	rank, device int
}

// A fault is one thing that goes wrong in a run.
type fault struct {
	*form
	attempt     int
	counter     counter
	at          int // from 0
	rank, other int // two different ones, if there are so many
	duration    time.Duration
}

// A form is one way for a kind of fault to happen.
type form struct {
	kind       Faults
	trigger    trigger
	needsPeers bool          // it needs several ranks
	longest    time.Duration // of its durations
	// strike has the scheduler's mutex, and says what it has done.
	strike func(*injector, fault) string
}

// longestStoreOutage is short, since each restart during one costs an attempt.
const longestStoreOutage = 10 * time.Second

var forms = []*form{
	{kind: Crashes, strike: func(in *injector, f fault) string {
		in.ranks[f.rank].kill()
		return fmt.Sprintf("rank %d is killed", f.rank)
	}},
	{kind: Crashes, needsPeers: true, strike: func(in *injector, f fault) string {
		in.ranks[f.rank].transport.close(false)
		in.ranks[f.rank].kill()
		in.network.cutOff(horizon, isolating(f.rank))
		return fmt.Sprintf("the machine of rank %d falls silent", f.rank)
	}},
	{kind: Pauses, longest: time.Hour, strike: func(in *injector, f fault) string {
		in.network.pause(f.rank, f.duration)
		return fmt.Sprintf("rank %d pauses for %v", f.rank, f.duration)
	}},
	partition(func(f fault, from, to int) bool { return isolating(f.rank)(from, to) }, "rank %[1]d is cut off for %[3]v"),
	partition(func(f fault, from, _ int) bool { return from == f.rank }, "nobody hears rank %[1]d for %[3]v"),
	partition(func(f fault, from, to int) bool { return from == f.rank && to == f.other }, "rank %[2]d does not hear rank %[1]d for %[3]v"),
	partition(func(f fault, from, to int) bool {
		middle := max(f.rank, f.other)
		return (from < middle) != (to < middle)
	}, "the ranks below %[4]d and the others are apart for %[3]v"),
	{kind: Restarts, longest: time.Minute, strike: func(in *injector, f fault) string {
		in.terminate(f.rank, f.duration)
		return fmt.Sprintf("the launcher signals all ranks from rank %d on, and kills them after %v", f.rank, f.duration)
	}},
	{kind: Restarts, needsPeers: true, strike: func(in *injector, f fault) string {
		in.ranks[f.rank].interrupt(nil)
		return fmt.Sprintf("rank %d is signalled", f.rank)
	}},
	{kind: StoreFailures, longest: longestStoreOutage, strike: func(in *injector, f fault) string {
		in.store.failingUntil = max(in.store.failingUntil, in.troubleStore(f.duration))
		return fmt.Sprintf("the store fails for %v", f.duration)
	}},
	inOneCall(StoreFailures, atStoreWrite, mishap{refused: true}, "it fails"),
	inOneCall(StoreFailures, atStoreWrite, mishap{replyLost: true}, "it fails after it has taken effect"),
	inOneCall(StoreFailures, atStoreRead, mishap{refused: true}, "it fails"),
	inOneCall(StoreFailures, atStoreListing, mishap{refused: true}, "it fails"),
	lagging(atStoreWrite, false, "it takes %v"),
	lagging(atStoreWrite, true, "its rank is killed, and it takes effect after %v"),
	lagging(atStoreRead, false, "it takes %v"),
	lagging(atStoreListing, false, "it takes %v"),
	{kind: StoreLags, longest: longestStoreOutage, strike: func(in *injector, f fault) string {
		in.store.staleUntil = max(in.store.staleUntil, in.troubleStore(f.duration))
		return fmt.Sprintf("listings leave out new files for %v", f.duration)
	}},
	inOneCall(StoreCuts, atStoreWrite, mishap{cut: true}, "it is cut"),
	inOneCall(StoreCuts, atStoreWrite, mishap{cut: true, killsCaller: true}, "its rank is killed half-way"),
	inOneCall(StoreCuts, atStoreRead, mishap{cut: true}, "it is cut"),
	inOneCall(TornWrites, atStoreWrite, mishap{torn: true, killsCaller: true}, "its rank is killed, and half the file stays"),
	failingOp(failsBefore, "device %d of rank %d fails it"),
	failingOp(failsAfter, "device %d of rank %d runs it, and then fails"),
}

// partition's format takes the two ranks, the duration, and the higher rank.
func partition(cuts func(f fault, from, to int) bool, format string) *form {
	return &form{kind: Partitions, needsPeers: true, longest: time.Hour, strike: func(in *injector, f fault) string {
		in.network.cutOff(f.duration, func(from, to int) bool { return cuts(f, from, to) })
		return fmt.Sprintf(format, f.rank, f.other, f.duration, max(f.rank, f.other))
	}}
}

func inOneCall(kind Faults, at trigger, m mishap, text string) *form {
	return &form{kind: kind, trigger: at, strike: func(in *injector, _ fault) string {
		in.store.next = m
		return text
	}}
}

func lagging(at trigger, kills bool, format string) *form {
	return &form{kind: StoreLags, trigger: at, longest: time.Hour, strike: func(in *injector, f fault) string {
		in.store.next = mishap{lag: f.duration, killsCaller: kills}
		in.troubleStore(f.duration)
		return fmt.Sprintf(format, f.duration)
	}}
}

func failingOp(when opFailure, format string) *form {
	return &form{kind: DeviceFailures, trigger: atOp, strike: func(in *injector, f fault) string {
		in.nextOp = when
		return fmt.Sprintf(format, f.counter.device, f.counter.rank)
	}}
}
