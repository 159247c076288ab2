package testutil

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A Cluster describes the machines and the network that [Simulate] and [CheckRecovery] run a program on. Only Ranks
// must be set.
//
// The network is a tree. A message goes up from its sender and down to its receiver, so it crosses two links within a
// machine, four within a rack, and six between racks. A link that is not set costs nothing.
type Cluster struct {
	Ranks           int
	RanksPerMachine int // how many consecutive ranks share a machine; the default is 1
	MachinesPerRack int // how many consecutive machines share a rack; by default all do

	RankLink    Link // from each rank to its machine
	MachineLink Link // from each machine to its rack
	RackLink    Link // from each rack to the others

	// These override the links above for single ranks, machines and racks, which are numbered from 0.
	RankLinks, MachineLinks, RackLinks map[int]Link

	// Processor is the speed of each device from [Rank.Device].
	Processor Processor
	// Slowdowns maps a machine's number to a factor for its compute times: with 2, it takes twice as long.
	Slowdowns map[int]float64

	// Seed determines the links' jitter.
	Seed uint64
}

// A Link is one connection in the network of a [Cluster]. It is full duplex: each direction has the whole bandwidth.
type Link struct {
	Latency   time.Duration
	Bandwidth float64       // in bytes a second, shared by all that cross it; 0 is unlimited
	Jitter    time.Duration // the upper bound of a uniformly distributed extra delay for each message
}

// A Processor says how long ops take. A rate of 0 is unlimited. Collectives, views and constants take no time.
type Processor struct {
	FLOPS     float64 // for matrix products, convolutions, attention and recurrent layers
	Bandwidth float64 // in bytes a second, at which all other ops read their operands and write their results

	// OpTime, if set, replaces both rates. It may be called concurrently.
	OpTime func(op customdevice.Op, operands []customdevice.Type) time.Duration
}

// The levels of the tree, from its leaves. Each member of a level has one link to the level above.
const (
	rankLevel = iota
	machineLevel
	rackLevel
	levelCount
)

// maxRanks is the size of the largest group.
const maxRanks = 1 << 16

// place returns the rank itself, its machine and its rack.
func (c *Cluster) place(rank int) [levelCount]int {
	machine := rank / cmp.Or(c.RanksPerMachine, 1)
	return [...]int{rank, machine, machine / cmp.Or(c.MachinesPerRack, c.Ranks)}
}

// count returns how many members a level has.
func (c *Cluster) count(level int) int { return c.place(c.Ranks - 1)[level] + 1 }

// top returns the highest level whose links a message crosses.
func (c *Cluster) top(from, to int) int {
	a, b := c.place(from), c.place(to)
	level := rackLevel
	for level > rankLevel && a[level] == b[level] {
		level--
	}
	return level
}

// links returns a level's usual link, and the exceptions to it.
func (c *Cluster) links(level int) (Link, map[int]Link) {
	switch level {
	case rankLevel:
		return c.RankLink, c.RankLinks
	case machineLevel:
		return c.MachineLink, c.MachineLinks
	}
	return c.RackLink, c.RackLinks
}

func (c *Cluster) check() error {
	if c.Ranks < 1 || c.Ranks > maxRanks {
		return invalid.Argument("the cluster has %d ranks; set Ranks to a number from 1 to %d", c.Ranks, maxRanks)
	}
	if c.RanksPerMachine < 0 || c.MachinesPerRack < 0 {
		return invalid.Argument("RanksPerMachine is %d and MachinesPerRack is %d; give positive numbers, or 0 for the default", c.RanksPerMachine, c.MachinesPerRack)
	}
	var errs []error
	for level, field := range [...]string{"RankLink", "MachineLink", "RackLink"} {
		usual, exceptions := c.links(level)
		errs = append(errs, usual.check(field))
		for _, i := range slices.Sorted(maps.Keys(exceptions)) {
			name := fmt.Sprintf("%ss[%d]", field, i)
			errs = append(errs, c.checkMember(name, level, i), exceptions[i].check(name))
		}
	}
	for _, machine := range slices.Sorted(maps.Keys(c.Slowdowns)) {
		name, factor := fmt.Sprintf("Slowdowns[%d]", machine), c.Slowdowns[machine]
		errs = append(errs, c.checkMember(name, machineLevel, machine))
		if factor <= 0 || math.IsNaN(factor) || math.IsInf(factor, 0) {
			errs = append(errs, invalid.Argument("%s is %v; give a finite factor above 0", name, factor))
		}
	}
	errs = append(errs, checkRate("Processor.FLOPS", c.Processor.FLOPS), checkRate("Processor.Bandwidth", c.Processor.Bandwidth))
	return errors.Join(errs...)
}

func (c *Cluster) checkMember(name string, level, index int) error {
	if index < 0 || index >= c.count(level) {
		return invalid.Argument("%s is not in the cluster; give an index from 0 to %d", name, c.count(level)-1)
	}
	return nil
}

func (l Link) check(name string) error {
	return errors.Join(checkDuration(name+".Latency", l.Latency), checkRate(name+".Bandwidth", l.Bandwidth), checkDuration(name+".Jitter", l.Jitter))
}

func checkDuration(name string, d time.Duration) error {
	if d < 0 || d > horizon {
		return invalid.Argument("%s is %v; give a time from 0 to %v", name, d, horizon)
	}
	return nil
}

func checkRate(name string, rate float64) error {
	if rate < 0 || math.IsNaN(rate) {
		return invalid.Argument("%s is %v; give a positive rate, or 0 for no limit", name, rate)
	}
	return nil
}

// timeFor returns how long an amount of work takes at a rate for each second.
func timeFor(amount, rate float64) time.Duration {
	if rate == 0 {
		return 0
	}
	return scaled(time.Second, amount/rate)
}

// scaled stops beyond the horizon, so that sums of times cannot overflow.
func scaled(d time.Duration, factor float64) time.Duration {
	return time.Duration(math.Round(min(float64(d)*factor, float64(2*horizon))))
}
