package testutil_test

import (
	"context"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/testutil"
)

func addTo(sums, terms []float32) {
	for i, term := range terms {
		sums[i] += term
	}
}

// sumOnRing needs a length that the group's size divides.
func sumOnRing(ctx context.Context, c comm, values []float32) error {
	size := c.Size()
	parts := slices.Collect(slices.Chunk(values, len(values)/size))
	incoming := make([]float32, len(values)/size)
	for step := range 2 * (size - 1) {
		out := (c.Rank() + 2*size - step) % size
		in := (out + size - 1) % size
		if err := collective.SendReceive(ctx, c, incoming, parts[out], (c.Rank()+1)%size, (c.Rank()+size-1)%size); err != nil {
			return err
		}
		if step < size-1 {
			addTo(parts[in], incoming)
		} else {
			copy(parts[in], incoming)
		}
	}
	return nil
}

// sumOnTree goes up a binomial tree and down again. It needs a size that is a power of two.
func sumOnTree(ctx context.Context, c comm, values []float32) error {
	incoming := make([]float32, len(values))
	distance := 1
	for ; distance < c.Size() && c.Rank()&distance == 0; distance *= 2 {
		if err := collective.SendReceive(ctx, c, incoming, nil, collective.Nobody, c.Rank()+distance); err != nil {
			return err
		}
		addTo(values, incoming)
	}
	if parent := c.Rank() - distance; parent >= 0 {
		if err := collective.SendReceive(ctx, c, values, values, parent, parent); err != nil {
			return err
		}
	}
	for distance /= 2; distance > 0; distance /= 2 {
		if err := collective.SendReceive(ctx, c, nil, values, c.Rank()+distance, collective.Nobody); err != nil {
			return err
		}
	}
	return nil
}

// The formulas are those of Thakur, Rabenseifner and Gropp (2005), where a message of n bytes takes α + nβ.
func TestAllReducesOnSendReceiveTakeTheTextbooksTimes(t *testing.T) {
	const alpha, beta = 20e-6, 1 / gigabyte
	link := testutil.Link{Latency: 10 * us, Bandwidth: gigabyte}
	for name, algorithm := range map[string]struct {
		sum     func(context.Context, comm, []float32) error
		seconds func(p, n float64) float64
	}{
		"ring": {sumOnRing, func(p, n float64) float64 { return 2 * (p - 1) * (alpha + n/p*beta) }},
		"tree": {sumOnTree, func(p, n float64) float64 { return 2 * math.Log2(p) * (alpha + n*beta) }},
	} {
		for _, c := range kit.Size([][2]int{{2, 8}, {2, 4 << 20}, {8, 64 << 10}, {8, 4 << 20}, {64, 256}, {64, 256 << 10}}, [][2]int{{8, 64 << 10}}) {
			ranks, bytes := c[0], c[1]
			got := timeOfSum(t, testutil.Cluster{Ranks: ranks, MachineLink: link}, bytes/4, algorithm.sum)
			ratio := got.Seconds() / algorithm.seconds(float64(ranks), float64(bytes))
			t.Logf("%s of %d, %d bytes: %v, which is %.3f of the formula", name, ranks, bytes, got, ratio)
			if math.Abs(ratio-1) > 0.1 {
				t.Errorf("%s of %d, %d bytes: it took %.3f of the formula's time", name, ranks, bytes, ratio)
			}
		}
	}
}

func timeOfSum(t *testing.T, cluster testutil.Cluster, length int, sum func(context.Context, comm, []float32) error) time.Duration {
	s, err := testutil.Simulate(t, cluster, func(ctx context.Context, r *testutil.Rank) error {
		return collective.RunOver(ctx, []collective.Transport{r.Transport()}, func(ctx context.Context, c comm) error {
			values := slices.Repeat([]float32{float32(c.Rank())}, length)
			r.Mark("start")
			err := sum(ctx, c, values)
			r.Mark("end")
			total := float32(c.Size() * (c.Size() - 1) / 2)
			kit.Equal(t, []float32{slices.Min(values), slices.Max(values)}, []float32{total, total})
			time.Sleep(time.Second) // so that its leaving takes no bandwidth from the others
			return err
		})
	})
	kit.OK(t, err)
	return kit.Must(s.Between("start", "end")).Time
}
