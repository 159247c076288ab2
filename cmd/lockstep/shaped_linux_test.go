package main

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/testutil"
)

// shapedRanks returns namespaces whose links to a switch carry so many bytes a second in each direction.
func shapedRanks(t *testing.T, ranks int, bandwidth float64) []string {
	hosts, _ := network(t, 1+ranks)
	shape := func(namespace, device string) {
		// The bucket holds a quarter of a millisecond, so that little of a step's traffic passes unshaped.
		args := fmt.Sprintf("-n %s qdisc add dev %s root tbf rate %.0fbps burst %.0f latency 1s", namespace, device, bandwidth, max(bandwidth/4000, 4000))
		out, err := exec.Command(kit.Program(t, "tc"), strings.Fields(args)...).CombinedOutput()
		kit.Need(t, err == nil, fmt.Sprintf("a kernel that can shape a link (%s)", out))
	}
	for rank, host := range hosts[1:] {
		shape(host, "eth")
		shape(hosts[0], fmt.Sprint("port", rank+1))
	}
	return hosts[1:]
}

// realStep trains on one thread in each namespace.
func realStep(t *testing.T, hosts []string, batch, steps int) (step time.Duration, weights string) {
	var ranks []*process
	for rank, host := range hosts {
		cmd := command(t, []string{"ip", "netns", "exec", host}, strings.Fields(fmt.Sprintf("train --json --tcp --shuffle=false --batch %d --steps %d", batch, steps))...)
		ranks = append(ranks, background(t, cmd, slices.Concat(placed("10.0.0.2:29400", rank, len(hosts)), []string{longToken, "GOMAXPROCS=1"})...))
	}
	endQuietly(t, 0, ranks[1:]...)
	kit.Equal(t, ranks[0].status(), 0)
	var result trainResult
	kit.OK(t, json.Unmarshal([]byte(ranks[0].out.String()), &result))
	return time.Duration(float64(batch) / result.SamplesPerSecond * 1e9), result.WeightsSHA256
}

// The times are only logged, and mean something on an idle machine. The weights show that both have run one job.
func TestASimulatedStepBesideARealOneOnShapedLinks(t *testing.T) {
	if !kit.Long() {
		t.Skip("it is a measurement")
	}
	const each = 250 // examples on a rank
	simulate := func(t *testing.T, cluster testutil.Cluster, steps int) (time.Duration, string) {
		return simulatedMLP{steps, func(fields []any, rank, ranks int) (*dataset.Table, error) {
			return dataset.NewTable(fields, each*ranks, dataset.WithPartition(rank, rank+1, ranks))
		}}.run(t, cluster)
	}
	// The processor is as fast as one rank alone is.
	processor := testutil.Processor{FLOPS: 100e9, Bandwidth: 10e9}
	simulated, _ := simulate(t, testutil.Cluster{Ranks: 1, Processor: processor}, 3)
	alone, _ := realStep(t, shapedRanks(t, 1, 1e9), each, 500)
	speed := simulated.Seconds() / alone.Seconds()
	processor.FLOPS *= speed
	processor.Bandwidth *= speed
	t.Logf("one rank alone takes %v a step", alone.Round(time.Microsecond))

	for _, c := range []struct{ ranks, megabits, steps int }{{2, 100, 50}, {2, 1000, 300}, {4, 100, 40}} {
		t.Run(fmt.Sprintf("%d ranks at %d Mbps", c.ranks, c.megabits), func(t *testing.T) {
			const payloadShare = 1448.0 / 1514 // of a full Ethernet frame, under IPv4 and TCP with timestamps
			rate := float64(c.megabits) * 1e6 / 8
			link := testutil.Link{Latency: 10 * time.Microsecond, Bandwidth: rate * payloadShare}
			measured, want := realStep(t, shapedRanks(t, c.ranks, rate), each*c.ranks, c.steps)
			simulated, got := simulate(t, testutil.Cluster{Ranks: c.ranks, MachineLink: link, Processor: processor}, c.steps)
			kit.Equal(t, got, want)
			t.Logf("simulated %v, real %v: %.2f", simulated.Round(time.Microsecond), measured.Round(time.Microsecond), simulated.Seconds()/measured.Seconds())
		})
	}
}
