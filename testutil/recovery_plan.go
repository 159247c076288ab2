package testutil

import (
	"cmp"
	"iter"
	"maps"
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"time"
)

// maxFaults is the most of one seed. Shrinking tries every subset of them.
const maxFaults = 5

// A planner draws faults for the places that an undisturbed run has.
type planner struct {
	ranks   int
	counts  map[counter]int
	devices []counter // of the ops, in order
	forms   [][]*form // that can strike, by kind
}

func newPlanner(kinds Faults, ranks int, counts map[counter]int) *planner {
	p := &planner{ranks: ranks, counts: counts}
	p.devices = slices.DeleteFunc(slices.Collect(maps.Keys(counts)), func(c counter) bool { return c.trigger != atOp })
	slices.SortFunc(p.devices, func(a, b counter) int { return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(a.device, b.device)) })
	possible := kinds
	if counts[counter{trigger: atStoreWrite}]+counts[counter{trigger: atStoreRead}]+counts[counter{trigger: atStoreListing}] == 0 {
		possible &^= StoreFailures | StoreLags | StoreCuts | TornWrites
	}
	if len(p.devices) == 0 {
		possible &^= DeviceFailures
	}
	if counts[counter{trigger: atEvent}] == 0 {
		possible &= DeviceFailures
	}
	for kind := Faults(1); kind <= lastFault; kind <<= 1 {
		ofKind := slices.DeleteFunc(slices.Clone(forms), func(f *form) bool { return f.kind != kind&possible || f.needsPeers && ranks == 1 })
		if len(ofKind) > 0 {
			p.forms = append(p.forms, ofKind)
		}
	}
	return p
}

func pick[T any](random *rand.Rand, choices []T) T { return choices[random.IntN(len(choices))] }

// plan returns a seed's faults, in order of their attempts.
func (p *planner) plan(seed uint64) (faults []fault) {
	random := rand.New(rand.NewPCG(seed, 1))
	attempt := 0
	for i := range 1 + random.IntN(maxFaults) {
		if i > 0 && random.IntN(2) == 0 {
			attempt++
		}
		f := p.draw(random, attempt)
		// Faults that come close together are the hard ones.
		if i > 0 && faults[i-1].attempt == attempt && faults[i-1].counter == f.counter && random.IntN(2) == 0 {
			f.at = faults[i-1].at + random.IntN(4*p.ranks)
		}
		faults = append(faults, f)
	}
	return faults
}

func (p *planner) draw(random *rand.Rand, attempt int) fault {
	f := fault{form: pick(random, pick(random, p.forms)), attempt: attempt, rank: random.IntN(p.ranks)}
	f.other = (f.rank + 1 + random.IntN(max(p.ranks-1, 1))) % p.ranks
	f.duration = drawDuration(random, f.longest)
	f.counter = counter{trigger: f.trigger}
	if f.trigger == atOp {
		f.counter = pick(random, p.devices)
	}
	places := max(p.counts[f.counter], p.ranks) // each rank of a run that resumes has a download
	if attempt > 0 {                            // which has less left to do
		places = 1 + random.IntN(places)
	}
	f.at = random.IntN(places)
	return f
}

// drawDuration gives each order of magnitude from a millisecond on the same chance.
func drawDuration(random *rand.Rand, longest time.Duration) time.Duration {
	milliseconds := math.Pow(float64(longest.Milliseconds()), random.Float64())
	return time.Duration(milliseconds) * time.Millisecond
}

// subsets yields those of the faults but the whole, smallest first.
func subsets(faults []fault) iter.Seq[[]fault] {
	return func(yield func([]fault) bool) {
		for size := range faults {
			for mask := range uint(1) << len(faults) {
				if bits.OnesCount(mask) != size {
					continue
				}
				var subset []fault
				for i, f := range faults {
					if mask>>i&1 == 1 {
						subset = append(subset, f)
					}
				}
				if !yield(withoutGaps(subset)) {
					return
				}
			}
		}
	}
}

// withoutGaps renumbers the attempts from 0, since one without a fault would end the job.
func withoutGaps(faults []fault) []fault {
	var attempts []int
	for i, f := range faults {
		if !slices.Contains(attempts, f.attempt) {
			attempts = append(attempts, f.attempt)
		}
		faults[i].attempt = slices.Index(attempts, f.attempt)
	}
	return faults
}
