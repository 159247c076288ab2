package train

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
)

// agreeOnSettings also compares the fields that decide which collectives a process calls.
func (job *Job) agreeOnSettings(ctx context.Context) error {
	own := map[string]string{
		"the seed":                       strconv.FormatUint(job.Seed, 10),
		"the choice of sparse gradients": strconv.FormatBool(job.Sparse),
		"saving in the background":       strconv.FormatBool(job.SaveInBackground),
		"the choice of eager steps":      strconv.FormatBool(job.Eager),
		"having checkpoints":             strconv.FormatBool(job.Checkpoints != nil),
		"writing digests":                strconv.FormatBool(job.Digests != nil),
		"the size of micro-batches":      strconv.Itoa(job.MicroBatch),
	}
	if job.Reducer != nil {
		own["the Reducer"] = fmt.Sprintf("%T", job.Reducer)
		own["PlainSteps"] = strconv.Itoa(job.PlainSteps)
	}
	if v := job.Validation; v.Data != nil {
		v.Data = nil
		own["the Validation"] = fmt.Sprintf("%+v", v)
	}
	if job.Average != (Average{}) {
		own["the Average"] = fmt.Sprintf("%+v", job.Average)
	}
	for key, value := range job.Metadata {
		own["the hash of metadata "+escaped(key)] = fmt.Sprintf("%016x", xxhash.Sum64String(value))
	}
	for name, value := range job.Settings {
		own["setting "+escaped(name)] = value
	}
	for name, value := range own {
		own[name] = strconv.Quote(value) // JSON would change bytes that are not UTF-8
	}
	all, err := jobs.Gather(ctx, jobs.Processes(job.Device), jobs.Settings, own, nil)
	for process, other := range all {
		if problems := differences("%s is %s in process 0, and %s in process "+strconv.Itoa(process), all[0], other); problems != nil {
			return invalid.Argument("the processes must agree on the job's settings, but %s", strings.Join(problems, "; "))
		}
	}
	return err
}

// escaped keeps JSON from changing what is not UTF-8.
func escaped(text string) string {
	quoted := strconv.Quote(text)
	return quoted[1 : len(quoted)-1]
}

// quotedUnlessEmpty is for a resume, where an empty setting is the same as none.
func quotedUnlessEmpty(settings map[string]string) map[string]string {
	quoted := map[string]string{}
	for name, value := range settings {
		if value != "" {
			quoted[name] = strconv.Quote(value)
		}
	}
	return quoted
}

// differences formats the name and both quoted values of each setting that differs.
func differences(format string, a, b map[string]string) (found []string) {
	for _, name := range keysOf(a, b) {
		if a[name] != b[name] {
			found = append(found, fmt.Sprintf(format, name, cmp.Or(a[name], "not set"), cmp.Or(b[name], "not set")))
		}
	}
	return found
}

// keysOf returns those that either map has, in order.
func keysOf(a, b map[string]string) []string {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(keys)
	return slices.Compact(keys)
}
