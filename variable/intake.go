package variable

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// An intake is one reading of a file's tensors for some variables. It is a [tensorfile.Chooser].
type intake struct {
	*loader
	name      string
	restoring bool // the file must be a checkpoint, and of these very variables

	checkpoint Checkpoint
	refusal    error                         // of the loader's check
	takers     map[string][]tensorfile.Entry // the variables' tensors, by the name that each has in the file
	extras     []string                      // that no variable takes, but that may be copies of what one does
	taken      map[string]*tensor.Tensor     // by their names in the file
	prints     map[string]fingerprint        // of all that was read, if there are extras

	values map[string]*tensor.Tensor // from finish, by the names of the variables' tensors
}

func (l *loader) newIntake(name string, restoring bool) *intake {
	return &intake{
		loader: l, name: name, restoring: restoring,
		takers: map[string][]tensorfile.Entry{}, taken: map[string]*tensor.Tensor{}, prints: map[string]fingerprint{},
	}
}

func (in *intake) readFile(open func() (io.ReadCloser, error)) error {
	return readWith(open, func(r io.Reader) error { return tensorfile.ReadChosen(r, in.restoring, formatKey, in) })
}

func readWith(open func() (io.ReadCloser, error), read func(io.Reader) error) error {
	r, err := open()
	if err != nil {
		return tensorfile.Unreadable(err)
	}
	defer r.Close() //nolint:errcheck // it was only read
	return read(r)
}

// Choose returns the names of the tensors to read, or every way in which the file does not fit the variables.
func (in *intake) Choose(h tensorfile.Header) (_ map[string]bool, err error) {
	_, isCheckpoint := h.Metadata[formatKey]
	if isCheckpoint || in.restoring {
		in.checkpoint, err = checkpointOf(in.name, h.Metadata)
		if err != nil {
			return nil, err
		}
		if in.check != nil {
			in.refusal = in.check(in.checkpoint)
		}
		if in.refusal != nil {
			return nil, nil // the checksum has the last word
		}
	}
	stored := map[string]tensorfile.Entry{}
	for _, e := range h.Entries {
		stored[e.Name] = e
	}
	problems, conversions := in.match(stored, h.Metadata)
	if !in.ignoreOthers {
		in.extras = in.untaken(stored, isCheckpoint && !in.restoring)
	}
	if in.extras != nil && (problems != nil || isCheckpoint || !in.mayAllBeCopies(stored)) {
		problems = append(problems, extrasProblem(in.extras))
	}
	if problems != nil {
		return nil, errMisfit(append(problems, conversions...))
	}
	chosen := map[string]bool{}
	for _, name := range slices.AppendSeq(slices.Clone(in.extras), maps.Keys(in.takers)) {
		chosen[name] = true
	}
	return chosen, nil
}

func errMisfit(problems []string) error {
	return invalid.Argument("the file does not fit the variables: %s", strings.Join(problems, "; "))
}

func extrasProblem(names []string) string {
	return fmt.Sprintf("no variable takes %q, as if it were of another model or optimizer; variable.WithOthersIgnored would skip those", names)
}

// match finds each variable's tensors. Conversions between kinds of number are no problem, but help to explain one.
func (in *intake) match(stored map[string]tensorfile.Entry, metadata map[string]string) (problems, conversions []string) {
	names := map[string]bool{}
	for _, v := range in.variables {
		names[v.name] = v.typ.Kind == customdevice.Mirrored
	}
	var missing []string
	for _, v := range in.variables {
		if problem := v.replicaProblem(stored, names); problem != "" {
			problems = append(problems, problem)
			continue
		}
		for _, want := range v.entries() {
			e, found := stored[want.Name]
			if tied, ok := metadata[want.Name]; ok && !found && !in.restoring {
				e, found = stored[tied]
			}
			switch {
			case !found && !in.restoring && strings.HasSuffix("."+want.Name, ".num_batches_tracked"):
				continue
			case !found:
				missing = append(missing, want.Name)
				continue
			case !in.fits(e, want):
				problems = append(problems, fmt.Sprintf("%q is %s in the file, and must be %s", e.Name, e.Type(), want.Type()))
			case e.DType.IsFloat() != want.DType.IsFloat():
				conversions = append(conversions, fmt.Sprintf("%q is %s in the file, and would be converted to %v", e.Name, e.Type(), want.DType))
			}
			in.takers[e.Name] = append(in.takers[e.Name], want)
		}
	}
	if missing != nil {
		problems = append(problems, fmt.Sprintf("it lacks %q", missing))
	}
	return problems, conversions
}

func (in *intake) fits(e, want tensorfile.Entry) bool {
	if in.restoring {
		return e.Shape.Equal(want.Shape) && (e.DType == want.DType || e.DType.IsFloat() && want.DType.IsFloat())
	}
	return e.DType != 0 && (e.Shape.Equal(want.Shape) || len(want.Shape) == 0 && e.Shape.Equal(tensor.Shape{1}))
}

// replicaProblem explains a per-device variable that was saved by another number of replicas, and strikes it from stored.
// A mirrored variable may have the name that one more replica would.
func (v *Variable) replicaProblem(stored map[string]tensorfile.Entry, mirrored map[string]bool) string {
	saved, replicas := 0, customdevice.Replicas(v.device)
	for v.typ.Kind == customdevice.PerDevice && stored[v.replicaName(saved)].Name != "" && !mirrored[v.replicaName(saved)] {
		saved++
	}
	if saved == 0 || saved == replicas {
		return ""
	}
	for replica := range saved {
		delete(stored, v.replicaName(replica))
	}
	return fmt.Sprintf("%q is per-device, with a value for each of %d replicas, and there is no rule to spread those over %d, so restore it on %[2]d",
		v.name, saved, replicas)
}

func (in *intake) untaken(stored map[string]tensorfile.Entry, skipState bool) (names []string) {
	for name := range stored {
		parameter := ownerOf(name)
		isState := in.takers[parameter] != nil || in.takers[parameter+"@0"] != nil
		if in.takers[name] == nil && (!skipState || !isState) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// ownerOf returns what comes before a name's last dot: a parameter's layer, or the parameter of an optimizer's state.
func ownerOf(name string) string { return name[:max(strings.LastIndexByte(name, '.'), 0)] }

// mayAllBeCopies reports whether each extra has the type and shape of something that a variable takes.
func (in *intake) mayAllBeCopies(stored map[string]tensorfile.Entry) bool {
	types := map[string]bool{}
	for name := range in.takers {
		types[stored[name].Type()] = true
	}
	return !slices.ContainsFunc(in.extras, func(name string) bool { return !types[stored[name].Type()] })
}

// Take keeps only a fingerprint of an extra, so that the file of a larger model is refused before it fills the memory.
func (in *intake) Take(name string, t *tensor.Tensor) {
	if in.extras != nil {
		in.prints[name] = fingerprintOf(t)
	}
	if in.takers[name] != nil {
		in.taken[name] = t
	}
}

type fingerprint struct {
	typ     string
	hash    [sha256.Size]byte
	uniform bool // all its elements are the same
}

func fingerprintOf(t *tensor.Tensor) fingerprint {
	data := t.Bytes()
	rest := data[min(t.DType().Size(), len(data)):]
	return fingerprint{fmt.Sprint(t.DType(), t.Shape()), sha256.Sum256(data), bytes.HasPrefix(data, rest)}
}

// notCopies returns the extras that are not tied to what a variable takes. Tensors of zeros or ones are often equal by
// chance, so those count only in a layer that has a copy which is not uniform.
func (in *intake) notCopies() []string {
	originals, tiedLayers := map[fingerprint]bool{}, map[string]bool{}
	for name := range in.takers {
		originals[in.prints[name]] = true
	}
	for _, name := range in.extras {
		layer := ownerOf(name)
		if layer != "" && originals[in.prints[name]] && !in.prints[name].uniform {
			tiedLayers[layer] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(in.extras), func(name string) bool {
		return originals[in.prints[name]] && (!in.prints[name].uniform || tiedLayers[ownerOf(name)])
	})
}

// finish makes the variables' values, once the file is known to be sound.
func (in *intake) finish() error {
	if in.refusal != nil {
		return in.refusal
	}
	var problems []string
	if others := in.notCopies(); len(others) > 0 {
		problems = append(problems, extrasProblem(others))
	}
	in.values = map[string]*tensor.Tensor{}
	for _, name := range slices.Sorted(maps.Keys(in.takers)) {
		t := in.taken[name]
		delete(in.taken, name)
		for _, want := range in.takers[name] {
			value, err := converted(t, want)
			if err != nil {
				return err
			}
			if t.DType() != want.DType && !want.DType.IsFloat() && !sameNumbers(t, value) {
				problems = append(problems, fmt.Sprintf("%q is %v in the file, with a value that %v cannot hold", name, t.DType(), want.DType))
			}
			in.values[want.Name] = value
		}
	}
	if problems != nil {
		return errMisfit(problems)
	}
	return nil
}

func converted(t *tensor.Tensor, want tensorfile.Entry) (*tensor.Tensor, error) {
	if t.DType() == want.DType && t.Shape().Equal(want.Shape) {
		return t, nil
	}
	value, err := tensor.Zeros(want.DType, want.Shape...)
	if err == nil {
		kernel.Convert(want.DType, value.Bytes(), t.DType(), t.Bytes())
	}
	return value, err
}

// sameNumbers compares tensors of one length and of different types.
func sameNumbers(a, b *tensor.Tensor) bool {
	widened := func(into []float64, t *tensor.Tensor, start int) []float64 {
		count, size := min(len(into), t.Len()-start), t.DType().Size()
		kernel.Convert(tensor.Float64, memory.Bytes(into[:count]), t.DType(), t.Bytes()[start*size:][:count*size])
		return into[:count]
	}
	var left, right [512]float64
	for start := 0; start < a.Len(); start += len(left) {
		if !slices.Equal(widened(left[:], a, start), widened(right[:], b, start)) {
			return false
		}
	}
	return true
}
