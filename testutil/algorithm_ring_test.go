package testutil_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/testutil"
)

// chunk returns one of a group's even parts of data. The number wraps around.
func chunk[T any](c comm, data []T, number int) []T {
	size := c.Size()
	number = (number%size + size) % size
	start := func(n int) int { return n*(len(data)/size) + min(n, len(data)%size) }
	return data[start(number):start(number+1)]
}

func neighbours(c comm) (next, previous int) {
	return (c.Rank() + 1) % c.Size(), (c.Rank() + c.Size() - 1) % c.Size()
}

func add[T float32 | float64 | int32 | int64](sum, term []T) {
	for i, value := range term {
		sum[i] += value
	}
}

func ringAllReduce(ctx context.Context, c *collective.Comm, data []float32, _ int) ([]float32, error) {
	next, previous := neighbours(c)
	for step := range c.Size() - 1 {
		own := chunk(c, data, c.Rank()-step-1)
		incoming := make([]float32, len(own))
		if err := collective.SendReceive(ctx, c, incoming, chunk(c, data, c.Rank()-step), next, previous); err != nil {
			return nil, err
		}
		add(own, incoming)
	}
	for step := range c.Size() - 1 {
		if err := collective.SendReceive(ctx, c, chunk(c, data, c.Rank()-step), chunk(c, data, c.Rank()-step+1), next, previous); err != nil {
			return nil, err
		}
	}
	return data, nil
}

func TestARingIsAnAllReduce(t *testing.T) {
	if err := testutil.CheckCollective(t, testutil.AllReduce, ringAllReduce); err != nil {
		t.Error(err)
	}
}

// A buggyRing is a ring all-reduce with the bug that it names. The comments mark the lines that the check must lead to.
type buggyRing string

func (bug buggyRing) chunk(c comm, data []float32, number int) []float32 {
	number = (number + 2*c.Size()) % c.Size()
	switch bug {
	case "drops the remainder":
		length := len(data) / c.Size()
		return data[number*length : (number+1)*length]
	case "rounds chunks up":
		length := (len(data) + c.Size() - 1) / c.Size()
		return data[number*length : (number+1)*length] // line: bounds
	}
	return chunk(c, data, number)
}

func (bug buggyRing) allReduce(ctx context.Context, c comm, data []float32, _ int) ([]float32, error) {
	for step := range c.Size() - 1 {
		own := bug.chunk(c, data, c.Rank()-step-1)
		if err := bug.reduceStep(ctx, c, own, bug.chunk(c, data, c.Rank()-step)); err != nil {
			return nil, err
		}
	}
	steps, finished := c.Size()-1, c.Rank()+1
	switch bug {
	case "skips the last step":
		steps--
	case "is off by one":
		finished--
	}
	for step := range steps {
		if err := bug.gatherStep(ctx, c, bug.chunk(c, data, finished-step-1), bug.chunk(c, data, finished-step)); err != nil {
			return nil, err
		}
	}
	return data, nil
}

func (bug buggyRing) reduceStep(ctx context.Context, c comm, own, outgoing []float32) error {
	next, previous := neighbours(c)
	incoming := make([]float32, len(own))
	send := func(c comm) error { return collective.Send(ctx, c, outgoing, next) }           // line: send
	receive := func(c comm) error { return collective.Receive(ctx, c, incoming, previous) } // line: receive
	switch bug {
	case "sends before it receives":
		if err := send(c); err != nil {
			return err
		}
		defer add(own, incoming)
		return receive(c)
	case "reuses a buffer": // one scratch buffer, for both ways
		scratch := make([]float32, max(len(own), len(outgoing)))
		copy(scratch, outgoing)
		outgoing, incoming = scratch[:len(outgoing)], scratch[:len(own)]
	case "reads early":
		receiving := collective.Start(c, receive)
		if err := send(c); err != nil {
			return err
		}
		add(own, incoming)
		return receiving.Wait()
	}
	sending := collective.Start(c, send)
	if err := receive(c); err != nil && bug != "swallows an error" {
		return err
	}
	add(own, incoming)
	if err := sending.Wait(); err != nil && bug != "ignores what Wait says" {
		return err
	}
	return nil
}

func (bug buggyRing) gatherStep(ctx context.Context, c comm, incoming, outgoing []float32) error {
	next, previous := neighbours(c)
	if bug == "misses a call" && next == 0 { // as in a chain
		next = collective.Nobody
	}
	if bug == "adds in the second half" {
		defer add(incoming, slices.Clone(incoming))
	}
	err := collective.SendReceive(ctx, c, incoming, outgoing, next, previous) // line: gather
	if bug == "ignores the last error" {
		return nil
	}
	return err
}

// ringLine returns the line of this file that has the mark, as messages name it.
func ringLine(t *testing.T, mark string) string {
	const file = "algorithm_ring_test.go"
	lines := strings.Split(string(kit.Must(os.ReadFile(file))), "\n")
	index := slices.IndexFunc(lines, func(line string) bool { return strings.HasSuffix(line, "// line: "+mark) })
	if index < 0 {
		t.Fatalf("no line has the mark %q", mark)
	}
	return fmt.Sprintf("%s:%d", file, index+1)
}

func TestEachBugInARingIsCaughtAndLeadsToItsLine(t *testing.T) {
	kit.OK(t, testutil.CheckCollective(t, testutil.AllReduce, buggyRing("").allReduce, fewSizes))
	for _, test := range []struct {
		bug        buggyRing
		size       int
		says, mark string
	}{
		{"is off by one", 2, "is missing", "gather"},
		{"rounds chunks up", 2, "out of range", "bounds"},
		{"drops the remainder", 2, "member 1 never sends it", "send"},
		{"skips the last step", 2, "member 1 never sends it", "send"}, // no step of the second half is left
		{"skips the last step", 3, "is never sent on", "gather"},
		{"adds in the second half", 2, "is counted twice", "gather"},
		{"adds in the second half", 3, "is counted twice", "gather"},
		{"sends before it receives", 2, "deadlock", "send"},
		{"misses a call", 2, "was waiting in its receive", "gather"},
		{"swallows an error", 2, "dropped the error of its", "receive"},
		{"ignores what Wait says", 2, "dropped the error of its", "send"},
		{"ignores the last error", 2, "dropped the error of its", "gather"},
		{"reuses a buffer", 2, "wrote to the input of its started send", "send"},
		{"reads early", 2, "is read before it is waited for", "receive"},
	} {
		t.Run(string(test.bug), func(t *testing.T) {
			err := testutil.CheckCollective(t, testutil.AllReduce, test.bug.allReduce, testutil.WithGroupSizes(1, test.size, 5))
			t.Log(err)
			mentions(t, err, test.says, ringLine(t, test.mark), fmt.Sprintf("WithGroupSizes(%d)", test.size))
		})
	}
}

func TestACaseFailsAloneAsItDidAmongTheOthers(t *testing.T) {
	for _, bug := range []buggyRing{"is off by one", "swallows an error", "reads early"} {
		err := testutil.CheckCollective(t, testutil.AllReduce, bug.allReduce)
		mentions(t, err, "run only this case with ")
		var size, length int
		_, options, _ := strings.Cut(err.Error(), "run only this case with ")
		kit.Must(fmt.Sscanf(options, "testutil.WithGroupSizes(%d), testutil.WithLengths(%d)", &size, &length))
		mentions(t, testutil.CheckCollective(t, testutil.AllReduce, bug.allReduce, testutil.WithGroupSizes(size), testutil.WithLengths(length)), err.Error())
	}
}

func TestTheScheduleCheckLeadsToTheLineToo(t *testing.T) {
	for _, test := range []struct {
		bug        buggyRing
		says, mark string
	}{
		{"misses a call", "was waiting in its receive", "gather"},
		{"ignores the last error", "dropped the error of its", "gather"},
		{"reuses a buffer", "wrote to the input of its started send", "send"},
		{"reads early", "is read before it is waited for", "receive"},
	} {
		t.Run(string(test.bug), func(t *testing.T) {
			err := testutil.CheckSchedules(t, 2, func(ctx context.Context, c comm) ([]float32, error) {
				data := []float32{float32(1 + c.Rank()), float32(10 + c.Rank())}
				return test.bug.allReduce(ctx, c, data, 0)
			})
			mentions(t, err, test.says, ringLine(t, test.mark))
		})
	}
}
