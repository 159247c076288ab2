package variable

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/lockstep/lockstep/internal/invalid"
)

// A Comparison says where two runs part. Its JSON is what the command prints.
type Comparison struct {
	// Equal is how many steps both runs have recorded with the same bits, before any that differs.
	Equal int `json:"equal_steps"`
	// Step is the first after which they differ, or else the last that both have recorded.
	Step int `json:"step"`
	// Variables are those that differ after it, or that only one run has, in the first run's order. There are none if the runs agree.
	Variables []string `json:"variables"`
}

// String names the step and the first variable.
func (c Comparison) String() string {
	if len(c.Variables) == 0 {
		return fmt.Sprintf("the runs agree at all %d steps that both have recorded, up to step %d", c.Equal, c.Step)
	}
	text := fmt.Sprintf("the runs part at step %d, in variable %q", c.Step, c.Variables[0])
	if len(c.Variables) > 1 {
		text += fmt.Sprintf(" and %d more", len(c.Variables)-1)
	}
	if c.Equal == 0 {
		text += "; they have no earlier step in common"
	}
	return text
}

// CompareDigests reads what [WriteDigests] has written for two runs, and compares the steps that both have. A run that goes
// back to a step, as when it resumes, replaces all that it had written from there on. So append to one file.
func CompareDigests(first, second io.Reader) (Comparison, error) {
	a, err := readDigests(first)
	if err != nil {
		return Comparison{}, fmt.Errorf("the first run: %w", err)
	}
	b, err := readDigests(second)
	if err != nil {
		return Comparison{}, fmt.Errorf("the second run: %w", err)
	}
	c := Comparison{Variables: []string{}}
	for _, own := range a {
		i, found := b.find(own.step)
		if !found {
			continue
		}
		c.Step, c.Variables = own.step, own.differences(b[i])
		if len(c.Variables) > 0 {
			return c, nil
		}
		c.Equal++
	}
	if c.Equal == 0 {
		return Comparison{}, invalid.Argument("the first run has steps %d to %d and the second %d to %d, and none is in both; record the same steps",
			a[0].step, a[len(a)-1].step, b[0].step, b[len(b)-1].step)
	}
	return c, nil
}

// A state is a digestLine in less memory.
type state struct {
	step  int
	names []string // shared with the state before, if they are the same
	sums  []uint64
}

func (s state) differences(other state) []string {
	names := []string{}
	if slices.Equal(s.sums, other.sums) && slices.Equal(s.names, other.names) {
		return names
	}
	theirs := map[string]uint64{}
	for i, name := range other.names {
		theirs[name] = other.sums[i]
	}
	for i, name := range s.names {
		if sum, found := theirs[name]; !found || sum != s.sums[i] {
			names = append(names, name)
		}
		delete(theirs, name)
	}
	for _, name := range other.names {
		if _, onlyTheirs := theirs[name]; onlyTheirs {
			names = append(names, name)
		}
	}
	return names
}

// A trajectory is the states of a run, in order of their steps.
type trajectory []state

func (t trajectory) find(step int) (int, bool) {
	return slices.BinarySearchFunc(t, step, func(s state, step int) int { return cmp.Compare(s.step, step) })
}

// maxDigestLine has room for a million variables.
const maxDigestLine = 128 << 20

func readDigests(r io.Reader) (t trajectory, _ error) {
	if r == nil {
		return nil, invalid.Argument("the reader is nil")
	}
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, maxDigestLine)
	var names []string
	for number := 1; lines.Scan(); number++ {
		text := bytes.Trim(lines.Bytes(), " \t\ufeff")
		if len(text) == 0 {
			continue
		}
		s, err := parseState(text)
		if err != nil {
			return nil, invalid.Argument("line %d has no digests (%v); give a file that a run has written, and delete any line that was cut short", number, err)
		}
		if slices.Equal(s.names, names) {
			s.names = names
		}
		names = s.names
		kept, _ := t.find(s.step)
		t = append(t[:kept], s)
	}
	if err := lines.Err(); err != nil {
		return nil, fmt.Errorf("reading its digests: %w", err)
	}
	if len(t) == 0 {
		return nil, invalid.Argument("it has no digests; have the run write some")
	}
	return t, nil
}

func parseState(text []byte) (state, error) {
	line := digestLine{Step: -1}
	if err := json.Unmarshal(text, &line); err != nil {
		return state{}, err
	}
	if line.Step < 0 || len(line.Variables) == 0 {
		return state{}, errors.New("it lacks a step or variables")
	}
	s := state{step: line.Step}
	for _, v := range line.Variables {
		sum, err := strconv.ParseUint(v.Digest, 16, 64)
		if err != nil {
			return state{}, err
		}
		s.names, s.sums = append(s.names, v.Name), append(s.sums, sum)
	}
	return s, nil
}
