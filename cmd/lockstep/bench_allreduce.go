package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/collective"
)

type allReduceRow struct {
	Peer     string `json:"peer"`
	Bytes    int    `json:"bytes"`
	NsPerOp  int64  `json:"ns_per_op"`
	MemcpyNs int64  `json:"memcpy_ns"`
}

func (r allReduceRow) String() string {
	return fmt.Sprintf("allreduce %d bytes: %d ns/op, and %d ns to copy them", r.Bytes, r.NsPerOp, r.MemcpyNs)
}

func allReduceCommand() *cobra.Command {
	var ranks rankFlags
	var secure tlsFlags
	cmd := &cobra.Command{
		Use:   "allreduce",
		Short: "Time a checked float32 sum between two members in shared memory, or among the ranks of a job",
		RunE: func(cmd *cobra.Command, _ []string) error {
			rules := ranks.rules()
			for _, flag := range []string{"join-timeout", "tls-cert", "tls-key", "tls-ca"} {
				rules = append(rules, rule{flag, ranks.tcp, "given with --tcp"})
			}
			if err := checkRules(cmd, rules); err != nil {
				return err
			}
			member := func(ctx context.Context, c *collective.Comm) error { return benchAllReduce(ctx, c, cmd) }
			if !ranks.isRank() {
				return collective.Run(cmd.Context(), 2, member)
			}
			return ranks.asRank(cmd, &secure, func(transport collective.Transport) error {
				return collective.RunOver(cmd.Context(), []collective.Transport{transport}, member)
			})
		},
	}
	ranks.addTo(cmd, "run among")
	secure.addTo(cmd)
	return cmd
}

func benchAllReduce(ctx context.Context, c *collective.Comm, cmd *cobra.Command) error {
	for _, size := range [][2]int{{4, 2000}, {4 << 10, 2000}, {64 << 10, 2000}, {1 << 20, 100}, {16 << 20, 3}, {64 << 20, 3}} {
		row, err := measureAllReduce(ctx, c, size[0], size[1])
		if err == nil && c.Rank() == 0 {
			err = printResult(cmd, row)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func measureAllReduce(ctx context.Context, c *collective.Comm, bytes, repeats int) (allReduceRow, error) {
	const rounds = 9
	in, out := make([]float32, bytes/4), make([]float32, bytes/4)
	for i := range in {
		in[i] = float32(i%97 + 1)
	}
	works := [2]func() error{
		func() error { copy(out, in); return nil },
		func() error { return collective.AllReduce(ctx, c, out, in, collective.Sum) },
	}
	var times [2][rounds]int64
	for round := range rounds {
		for i, work := range works {
			if err := collective.Barrier(ctx, c); err != nil {
				return allReduceRow{}, err
			}
			start := time.Now()
			for range repeats {
				if err := work(); err != nil {
					return allReduceRow{}, err
				}
			}
			times[i][round] = time.Since(start).Nanoseconds() / int64(repeats)
		}
	}
	for i, got := range out {
		if want := float32(c.Size()) * in[i]; got != want {
			return allReduceRow{}, fmt.Errorf("element %d of the sum is %v, not %v", i, got, want)
		}
	}
	return allReduceRow{"lockstep", bytes, median(times[1][:]), median(times[0][:])}, nil
}
