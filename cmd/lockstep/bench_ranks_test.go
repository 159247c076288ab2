//go:build unix

package main

import (
	"slices"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

// benchOverTCP starts a rank for each list of flags, which it adds to unevenSweep.
func benchOverTCP(t *testing.T, flagsByRank ...string) (ranks []*process) {
	address := kit.FreeAddress(t)
	for rank, flags := range flagsByRank {
		args := slices.Concat(unevenSweep, strings.Fields("--tcp --tcp-timeout 5m "+flags))
		ranks = append(ranks, background(t, command(t, nil, args...), placed(address, rank, len(flagsByRank))...))
	}
	return ranks
}

func TestBenchRunsAmongTheFirstRanksOverTCP(t *testing.T) {
	ranks := benchOverTCP(t, slices.Repeat([]string{"--members 2,3,1"}, 3)...)
	if ranks[0].status() != 0 {
		t.Fatal(&ranks[0].log)
	}
	kit.Equal(t, trialsIn(t, ranks[0].out.String()), unevenTrials(2, 3, 1))
	endQuietly(t, 0, ranks[1:]...)
}

func TestBenchRunsAmongAllRanksOverMPI(t *testing.T) {
	for _, flags := range kit.Size([]string{"--mpi", "--mpi --mpi-native"}, []string{"--mpi"}) {
		out, log, err := onRanks(t, kit.MPIs["Open MPI"], 3, slices.Concat(unevenSweep, strings.Fields(flags))...)
		if err != nil {
			t.Fatal(log)
		}
		kit.Equal(t, trialsIn(t, string(out)), unevenTrials(3))
	}
}

func TestBenchOverTCPFailsWithOneError(t *testing.T) {
	for want, flags := range map[string][]string{
		"asks for 3 ranks, but the job has 2": {"--members 3", "--members 3"},
		"smaller sizes":                       {"", "--max-bytes 1000T"},
		"7 iterations":                        {"", "--iterations 7"},
	} {
		ranks := benchOverTCP(t, flags...)
		ranks[0].failsWith(t, want)
		endQuietly(t, 1, ranks[1])
	}
}
