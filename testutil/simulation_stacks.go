package testutil

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/callsite"
)

// rankLabel marks the goroutines of a rank with its number. They also have their simulation's goroutineLabel.
const rankLabel = "lockstep.testutil.rank"

// labelRank marks the calling goroutine, and so all that it starts.
func (s *scheduler) labelRank(rank int) {
	labels := pprof.Labels(goroutineLabel, s.label, rankLabel, strconv.Itoa(rank))
	pprof.SetGoroutineLabels(pprof.WithLabels(context.Background(), labels))
}

// These read the text of a goroutine profile.
var (
	profiledRank  = regexp.MustCompile(`"` + rankLabel + `":"(\d+)"`)
	profiledFrame = regexp.MustCompile(`(?m)^#\t\S+\t(\S+)\+\S+\s+(.+):(\d+)$`)
)

// whereRanksWait returns a line for each place in the user's code at which a goroutine of a rank is blocked.
func (s *scheduler) whereRanksWait() string {
	const shown = 8
	var places []string
	for stack := range strings.SplitSeq(goroutinesOf(s.label), "\n\n") {
		rank, line := profiledRank.FindStringSubmatch(stack), userLineIn(stack)
		if rank != nil && line != "" {
			places = append(places, fmt.Sprintf("\nrank %s waits at %s", rank[1], line))
		}
	}
	slices.SortFunc(places, func(a, b string) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) })
	places = slices.Compact(places)
	return strings.Join(places[:min(len(places), shown)], "")
}

// userLineIn returns the innermost, or "".
func userLineIn(stack string) string {
	for _, match := range profiledFrame.FindAllStringSubmatch(stack, -1) {
		number, _ := strconv.Atoi(match[3]) // which is all digits
		if line := callsite.UserLine(runtime.Frame{Function: match[1], File: match[2], Line: number}); line != "" {
			return line
		}
	}
	return ""
}
