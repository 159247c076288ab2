package testutil

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/ccl"
)

// A loggedCall is what a run keeps of one call.
type loggedCall struct {
	ccl.Description
	number       int // among its member's calls
	began, ended int // in the order of the run's events; 0 if it has not ended
	err          error
	awaited      bool // the program has had its error, or is waiting for it

	// sent and received say how many times over the call's input and result held the tracer, if the run has one.
	sent, received float64
}

// A callSite is a place in the program. One line can both send and receive.
type callSite struct {
	line string
	kind ccl.Kind
}

func (c *loggedCall) site() callSite { return callSite{c.Line, c.Kind} }

func (c *loggedCall) String() string { return c.Text.String() }

// A callLog holds each member's calls, in order.
type callLog [][]*loggedCall

// matching returns the calls of all members that pass the test, in the order in which they ended.
func (l callLog) matching(test func(*loggedCall) bool) []*loggedCall {
	calls := slices.DeleteFunc(slices.Concat(l...), func(c *loggedCall) bool { return !test(c) })
	slices.SortStableFunc(calls, func(a, b *loggedCall) int { return a.ended - b.ended })
	return calls
}

func isFailed(c *loggedCall) bool { return c.err != nil }

func (l callLog) failed() []*loggedCall { return l.matching(isFailed) }

// after returns the calls that a member began once the given one had ended.
func (l callLog) after(call *loggedCall) []*loggedCall {
	return slices.DeleteFunc(slices.Clone(l[call.Member]), func(c *loggedCall) bool { return c.began < call.ended })
}

// summary says what a member called.
func (l callLog) summary(rank int) string {
	if len(l[rank]) == 0 {
		return fmt.Sprintf("member %d made no call", rank)
	}
	return fmt.Sprintf("member %d made these calls:%s", rank, listCalls(l[rank]))
}

// listCalls gives an indented line to each site, with its last call.
func listCalls(calls []*loggedCall) string {
	var sites []callSite
	bySite := map[callSite][]*loggedCall{}
	for _, call := range calls {
		site := call.site()
		if bySite[site] == nil {
			sites = append(sites, site)
		}
		bySite[site] = append(bySite[site], call)
	}
	var text strings.Builder
	for _, site := range sites {
		made := bySite[site]
		fmt.Fprintf(&text, "\n\t%v", made[len(made)-1])
		if len(made) > 1 {
			fmt.Fprintf(&text, ", the last of %d there", len(made))
		}
	}
	return text.String()
}
