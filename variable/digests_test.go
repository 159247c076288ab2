package variable_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

func TestADigestChangesWithAnyElementItsPlaceAndTheType(t *testing.T) {
	d, seen := kit.Parallel(t, 2), map[string]string{}
	note := func(what string, v *variable.Variable) {
		var line strings.Builder
		kit.OK(t, variable.WriteDigests(t.Context(), &line, 0, []*variable.Variable{v}))
		if other, found := seen[line.String()]; found {
			t.Errorf("%s has the digest of %s", what, other)
		}
		seen[line.String()] = what
	}
	for _, at := range []int{0, 1, 4096, 8192, 9999} {
		values := make([]float32, 10_000)
		values[at] = 1
		note(fmt.Sprint("a 1 at ", at), kit.Variable(t, d, "v", values))
	}
	for _, value := range []any{float32(0), int32(0), []float32{0}, [][]float32{{0}}, []float32{}} {
		note(fmt.Sprintf("%#v", value), kit.Variable(t, d, "v", value))
	}
	for _, rows := range [][]float32{{1, 2}, {2, 1}, {1, 3}} {
		v := kit.Variable(t, d, "v", []float32{0}, variable.WithValuePerDevice())
		kit.Run(t, d, func(s *ops.Scope) { v.Assign(s, parallel.Shard(s, rows)) })
		note(fmt.Sprint("per-device ", rows), v)
	}
	note("one device", kit.Variable(t, kit.CPU(t, 0), "v", float32(1)))
}

func TestWriteDigestsRefusesWhatItCannotRecord(t *testing.T) {
	v := []*variable.Variable{kit.Variable(t, kit.CPU(t, 0), "v", 1)}
	kit.Error(t, variable.WriteDigests(t.Context(), nil, 0, v), tensor.InvalidArgument, "writer")
	kit.Error(t, variable.WriteDigests(t.Context(), &strings.Builder{}, -1, v), tensor.InvalidArgument, "a step from 0 on")
	kit.Error(t, variable.WriteDigests(t.Context(), &strings.Builder{}, 0, nil), tensor.InvalidArgument, "some variables")
	v[0].Destroy(t.Context())
	kit.Error(t, variable.WriteDigests(t.Context(), &strings.Builder{}, 0, v), tensor.FailedPrecondition, "destroyed")
}

// digestLog takes lines such as "3 w=1 b=2".
func digestLog(lines ...string) (log string) {
	for _, line := range lines {
		fields := strings.Fields(line)
		for i, field := range fields[1:] {
			name, digest, _ := strings.Cut(field, "=")
			fields[1+i] = fmt.Sprintf(`{"name":%q,"digest":%q}`, name, digest)
		}
		log += fmt.Sprintf(`{"step":%s,"variables":[%s]}`+"\n", fields[0], strings.Join(fields[1:], ","))
	}
	return log
}

func TestAComparisonNamesTheFirstStepAndVariable(t *testing.T) {
	run := digestLog("0 w=1 b=1", "1 w=2 b=2", "2 w=3 b=3")
	for _, c := range []struct{ other, want string }{
		{run, "the runs agree at all 3 steps that both have recorded, up to step 2"},
		{"\ufeff" + strings.ReplaceAll(run, "\n", "\r\n\r\n"), "the runs agree at all 3 steps that both have recorded, up to step 2"},
		{digestLog("0 b=1 w=1", "1 b=2 w=2"), "the runs agree at all 2 steps that both have recorded, up to step 1"},
		{digestLog("0 w=1 b=1", "1 w=2 b=9", "2 w=9 b=9"), `the runs part at step 1, in variable "b"`},
		{digestLog("0 w=1 b=1", "2 b=9 w=9"), `the runs part at step 2, in variable "w" and 1 more`},
		{digestLog("1 w=2 b=2 m=0"), `the runs part at step 1, in variable "m"; they have no earlier step in common`},
		{digestLog("0 w=1 b=1", "1 w=2"), `the runs part at step 1, in variable "b"`},
		{digestLog("0 w=1 b=1", "1 w=9 b=9", "2 w=9 b=9", "1 w=2 b=2"), "the runs agree at all 2 steps that both have recorded, up to step 1"},
		{run + digestLog("1 w=9 b=2"), `the runs part at step 1, in variable "w"`},
	} {
		kit.Equal(t, kit.Must(variable.CompareDigests(strings.NewReader(run), strings.NewReader(c.other))).String(), c.want)
	}
	for other, want := range map[string]string{
		"":                    "the second run: it has no digests",
		run[:len(run)-9]:      "line 3 has no digests",
		`{"steps":3}`:         "line 1 has no digests",
		digestLog("0 w=text"): "line 1 has no digests",
		digestLog("7 w=1"):    "steps 0 to 2 and the second 7 to 7",
	} {
		_, err := variable.CompareDigests(strings.NewReader(run), strings.NewReader(other))
		kit.Error(t, err, tensor.InvalidArgument, want)
	}
}

func TestAReplicaThatHasDriftedChangesTheDigest(t *testing.T) {
	digests := func(second customdevice.Device) string {
		d := kit.Over(t, kit.CPU(t, 0), second)
		v := kit.Variable(t, d, "v", float32(1))
		kit.Run(t, d, func(s *ops.Scope) { v.Assign(s, ops.Neg(s, v.Read(s))) })
		var line strings.Builder
		kit.OK(t, variable.WriteDigests(t.Context(), &line, 0, []*variable.Variable{v}))
		return line.String()
	}
	if sound := digests(kit.CPU(t, 1)); digests(testutil.Inject(kit.CPU(t, 1), testutil.AtEvery("Neg"), testutil.FlipBit(0))) == sound {
		t.Errorf("both give %s", sound)
	}
}
