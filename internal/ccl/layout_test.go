package ccl

import (
	"slices"
	"testing"
)

// Each message of a check must be awaited by exactly the process that it is sent to.
func TestEveryHopHasASenderAndNobodyIsFlooded(t *testing.T) {
	for _, size := range append(allRanks(70)[1:], 129, 130, 257, 513, 515) {
		sent, awaited := map[[2]int]int{}, map[[2]int]int{}
		for own := range size {
			hops := newLayout(allRanks(size), own).hops
			for _, h := range hops {
				awaited[[2]int{h.from, own}]++
				for _, to := range slices.Concat(h.to, h.relay) {
					sent[[2]int{own, to}]++
				}
				if len(h.to)+len(h.relay) > 3*fanOut {
					t.Errorf("process %d of %d sends to %v and %v", own, size, h.to, h.relay)
				}
			}
			if size > 1 && !slices.Equal(hops[len(hops)-1].joined, []subtree{{0, size}}) {
				t.Errorf("process %d of %d ends with %v", own, size, hops[len(hops)-1].joined)
			}
		}
		for pair, count := range awaited {
			if sent[pair] != count || len(sent) != len(awaited) {
				t.Fatalf("among %d processes, %v send %d messages and await %d", size, pair, sent[pair], count)
			}
		}
	}
}
