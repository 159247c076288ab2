package job

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A step is all or nothing, so what must be the same in all processes need not be compared before it runs. It rides with
// the vote instead, as a claim.

// listedClaims bounds those that a ballot spells out. A step of many micro-batches has some for each.
const listedClaims = 16

type claims struct {
	Listed []claim       `json:"listed,omitempty"`
	All    digest.Digest `json:"all,omitempty"`
}

type claim struct {
	About string `json:"about"`
	Text  []byte `json:"text"` // which need not be UTF-8
	Line  string `json:"line"` // of the user's call, which need not be the same in all
}

// Claim has the running step fail at its vote, unless all processes make the same claims in the same order. It does
// nothing for a nil job.
func (j *Job) Claim(about Topic, text string) {
	if j == nil {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.current == nil { // it has failed to begin
		return
	}
	c := &j.current.claims
	c.All = c.All.Add(digest.Text(about.label)).Add(digest.Text(text))
	if len(c.Listed) < listedClaims {
		c.Listed = append(c.Listed, claim{about.label, []byte(text), callsite.User()})
	}
}

// contradiction finds a claim on which two processes differ. That counts even if the step has failed, and may be why.
func contradiction(ballots []ballot) error {
	for process, b := range ballots {
		first, other := ballots[0].Claims.Listed, b.Claims.Listed
		for i := 0; i < min(len(first), len(other)) && first[i].About == other[i].About; i++ {
			if !bytes.Equal(first[i].Text, other[i].Text) {
				return fmt.Errorf("at %s: %w", other[i].Line, errDiffers(first[i].About, first[i].Text, process, other[i].Text))
			}
		}
	}
	return nil
}

// unmatchedClaims is for a step that all processes have taken to its end.
func unmatchedClaims(ballots []ballot) error {
	other := dissenter(ballots, func(b ballot) digest.Digest { return b.Claims.All })
	if other < 0 {
		return nil
	}
	about := "what they give the step"
	listed := slices.Concat(ballots[other].Claims.Listed, ballots[0].Claims.Listed)
	if len(listed) > 0 {
		about = fmt.Sprintf("%s, such as %s", about, listed[len(listed)-1].About)
	}
	return invalid.Argument("the processes must agree on %s, but process 0 and process %d differ", about, other)
}
