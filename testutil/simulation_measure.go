package testutil

import (
	"cmp"
	"slices"
	"time"

	"github.com/lockstep/lockstep/internal/invalid"
)

// A Measurement is what a simulated program, or a part of it, has cost.
type Measurement struct {
	// Time runs from when the last rank reached the start to when the last rank reached the end.
	Time time.Duration

	// Rounds is the length of the longest chain of messages that were received in that time, each sent by the rank
	// that had received the one before. Where all messages take one latency and nothing else takes time, it is Time
	// over that latency.
	//
	// A message that Receive never returns is in no chain. One that it returns counts as a cause of all that its rank
	// sends later, needed or not, and a collective group receives each message as it arrives. So where some messages are
	// quicker than others, or some ranks, Rounds can be more than the algorithm needs.
	Rounds int

	// These count what each rank sent between its own start and end, headers included.
	Messages    int
	Bytes       int64
	BytesByRank []int64
	// These add up to Bytes. Traffic between racks does not count as between machines.
	BytesWithinMachines, BytesBetweenMachines, BytesBetweenRacks int64
}

// A traffic counts what a rank has sent.
type traffic struct {
	messages int
	bytes    [levelCount]int64 // by the highest level that they reach
}

// A receipt records that Receive has returned a message. Receipts are numbered in the order in which they happened.
type receipt struct {
	rank  int
	at    time.Duration
	cause int // the sender's latest receipt when it sent the message
}

const noReceipt = -1

// Total measures the whole program, including the messages that its groups send to join and to leave.
func (s *Simulation) Total() Measurement { return s.measure(make([]mark, len(s.ranks)), s.ends) }

// Between measures the part of the program between two marks. Each rank must have called [Rank.Mark] once with start,
// and then once with end.
func (s *Simulation) Between(start, end string) (Measurement, error) {
	var starts, ends []mark
	for _, r := range s.ranks {
		first, startErr := r.find(start)
		last, endErr := r.find(end)
		if err := cmp.Or(startErr, endErr); err != nil {
			return Measurement{}, err
		}
		if last < first {
			return Measurement{}, invalid.Argument("rank %d marked %q before %q; give the earlier mark first", r.Index(), end, start)
		}
		starts = append(starts, r.marks[first])
		ends = append(ends, r.marks[last])
	}
	return s.measure(starts, ends), nil
}

// find returns the index of the rank's one mark of a name.
func (r *Rank) find(name string) (int, error) {
	named := func(m mark) bool { return m.name == name }
	i := slices.IndexFunc(r.marks, named)
	switch {
	case i < 0:
		return 0, invalid.Argument("rank %d never marked %q; have every rank call Mark with that name", r.Index(), name)
	case slices.ContainsFunc(r.marks[i+1:], named):
		return 0, invalid.Argument("rank %d marked %q more than once; give each point a name of its own", r.Index(), name)
	}
	return i, nil
}

// measure takes a start and an end for each rank.
func (s *Simulation) measure(starts, ends []mark) Measurement {
	m := Measurement{BytesByRank: make([]int64, len(s.ranks))}
	byLevel := [...]*int64{&m.BytesWithinMachines, &m.BytesBetweenMachines, &m.BytesBetweenRacks}
	var from, until time.Duration
	for rank, start := range starts {
		end := ends[rank]
		from = max(from, start.at)
		until = max(until, end.at)
		m.Messages += end.sent.messages - start.sent.messages
		for level, total := range byLevel {
			bytes := end.sent.bytes[level] - start.sent.bytes[level]
			*total += bytes
			m.BytesByRank[rank] += bytes
			m.Bytes += bytes
		}
	}
	m.Time = until - from
	m.Rounds = s.rounds(from, until)
	return m
}

// rounds returns the longest chain of the messages received after one time, and up to another.
func (s *Simulation) rounds(from, until time.Duration) int {
	receipts := s.network.receipts
	longest := make([]int, len(s.ranks)) // by rank: the longest chain that has reached it so far
	after := make([]int, len(receipts))  // by receipt: the same for its rank, just then
	for i, r := range receipts {
		if r.at <= from || r.at > until {
			continue
		}
		length := 1
		if r.cause != noReceipt {
			length += after[r.cause]
		}
		longest[r.rank] = max(longest[r.rank], length)
		after[i] = longest[r.rank]
	}
	return slices.Max(longest)
}
