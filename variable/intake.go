package variable

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// An intake is one reading of a file's tensors for some variables. It is a [tensorfile.Chooser].
type intake struct {
	*loader
	name      string
	restoring bool // the file must be a checkpoint, and of these very variables

	checkpoint   Checkpoint
	isCheckpoint bool
	job          jobState // unless all its state is being restored
	parts        partList
	refusal      error                       // of the loader's check
	stored       map[string]tensorfile.Entry // by their names in the file
	sources      map[string]string           // for each name that a variable could have, that of its tensor in the file
	skipped      map[string]bool             // names in the file that need no variable

	takers  map[string][]taker     // the variables' tensors, by the name that each has in the file
	extras  []string               // that no variable takes, but that may be copies of what one does
	printed map[string]bool        // the extras' types: only a tensor of one of them needs a fingerprint
	prints  map[string]fingerprint // by their names in the file

	// The ways in which the file does not fit. Conversions between kinds of number are none, but help to explain one.
	problems, missing, conversions []string

	values map[string]*tensor.Tensor // by the names of the variables' tensors
	// checksum covers the stored tensors whose rows the processes divide, to show that all read the same file. It leaves out parts.
	checksum uint32
}

// A taker is one tensor of a variable, of which this process needs some rows: all, unless it is sharded.
type taker struct {
	tensorfile.Entry
	rows   rowRange
	spread bool // other processes take the other rows
}

func (t taker) zeros() (*tensor.Tensor, error) {
	if len(t.Shape) == 0 {
		return tensor.Zeros(t.DType)
	}
	return tensor.Zeros(t.DType, rowsOf(t.Entry, t.rows).Shape...)
}

func (v *Variable) takers() (takers []taker) {
	for _, e := range v.entries() {
		t := taker{Entry: e, rows: allRows(e)}
		if v.Sharded() {
			t.spread = job.Of(v.device) != nil
			t.rows.start, t.rows.stop = sharded.OwnRows(v.device, e.Shape)
		}
		takers = append(takers, t)
	}
	return takers
}

func (l *loader) newIntake(name string, restoring bool) *intake {
	return &intake{
		loader: l, name: name, restoring: restoring,
		stored: map[string]tensorfile.Entry{}, sources: map[string]string{}, skipped: map[string]bool{},
		takers: map[string][]taker{}, printed: map[string]bool{}, prints: map[string]fingerprint{},
		values: map[string]*tensor.Tensor{},
	}
}

// readFile reads one, and any parts that it lists.
func (in *intake) readFile(name string, open func(name string) (io.ReadCloser, error)) error {
	err := readWith(func() (io.ReadCloser, error) { return open(name) }, func(r io.Reader) error { return tensorfile.ReadChosen(r, in.restoring, formatKey, in) })
	if err != nil {
		return err
	}
	for name := range in.parts.Variables { // a process that needs no row of one must still assign it
		if err := in.allocate(in.takers[name]); err != nil {
			return err
		}
	}
	return in.readParts(open)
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
func (in *intake) Choose(h tensorfile.Header) (map[string]bool, error) {
	if err := in.begin(h); err != nil || in.refusal != nil { // after a refusal, the checksum has the last word
		return nil, err
	}
	in.matchVariables()
	in.findExtras()
	if err := in.misfit(); err != nil {
		return nil, err
	}
	chosen := map[string]bool{}
	for _, name := range slices.AppendSeq(slices.Clone(in.extras), maps.Keys(in.takers)) {
		chosen[name] = true
	}
	return chosen, nil
}

// begin takes in the header, and renames its tensors.
func (in *intake) begin(h tensorfile.Header) (err error) {
	_, in.isCheckpoint = h.Metadata[formatKey]
	if in.isCheckpoint || in.restoring {
		in.checkpoint, err = checkpointOf(in.name, h.Metadata)
		if err != nil {
			return err
		}
		if !in.restoring || in.ignoreOthers {
			in.job = jobStateOf(in.checkpoint)
		}
		if in.check != nil {
			in.refusal = in.check(in.checkpoint)
		}
	}
	if h.Metadata[formatKey] == partsFormat {
		var listed []tensorfile.Entry
		in.parts, listed, err = parsePartList(h.Metadata[partsKey])
		if err != nil {
			return err
		}
		h.Entries = slices.Concat(h.Entries, listed)
	}
	for _, e := range h.Entries {
		in.stored[e.Name] = e
		switch name := in.renamed(e.Name); {
		case name == "" && in.renamings != nil:
			in.skipped[e.Name] = true
		case in.sources[name] != "":
			return invalid.Argument("both %q and %q are renamed to %q; rename one of them to \"\", which skips it", in.sources[name], e.Name, name)
		default:
			in.sources[name] = e.Name
		}
	}
	for name, source := range in.sources {
		if result := in.job.resultFor(in.stored[source], in.stored).Name; result != source {
			in.sources[name], in.skipped[source] = result, true
		}
	}
	for _, alias := range slices.Sorted(maps.Keys(h.Metadata)) {
		if _, tied := in.stored[h.Metadata[alias]]; tied && !in.restoring {
			name := in.renamed(alias)
			in.sources[name] = cmp.Or(in.sources[name], h.Metadata[alias])
		}
	}
	return nil
}

func (in *intake) renamed(name string) string {
	for _, rename := range in.renamings {
		name = rename(name)
		if name == "" {
			break
		}
	}
	return name
}

// misfit returns every way in which the file has been found not to fit, or nil.
func (in *intake) misfit() error {
	problems := slices.Clone(in.problems)
	if in.missing != nil {
		problems = append(problems, fmt.Sprintf("it lacks %q, which variable.WithRenaming could find or variable.WithMissingAllowed allow", in.missing))
	}
	if len(in.extras) > 0 && (problems != nil || in.isCheckpoint || !in.mayAllBeCopies()) {
		problems = append(problems, extrasProblem(in.extras))
	}
	if problems == nil {
		return nil
	}
	return errMisfit(append(problems, in.conversions...))
}

func errMisfit(problems []string) error {
	return invalid.Argument("the file does not fit the variables: %s", strings.Join(problems, "; "))
}

func extrasProblem(names []string) string {
	return fmt.Sprintf("no variable takes %q, as if it were of another model or optimizer; variable.WithOthersIgnored would skip those", names)
}

func (in *intake) matchVariables() {
	mirrored := map[string]bool{}
	for _, v := range in.variables {
		mirrored[v.name] = v.typ.Kind == customdevice.Mirrored
	}
	for _, v := range in.variables {
		if in.checkReplicas(v, mirrored) {
			in.match(v.name, v.takers()...)
		}
	}
}

// match finds the tensors of one variable, or notes why it cannot.
func (in *intake) match(variable string, entries ...taker) {
	var missing []string
	for _, want := range entries {
		source, found := in.sources[want.Name]
		e := in.stored[source]
		switch {
		case !found:
			missing = append(missing, want.Name)
			continue
		case !in.fits(e, want.Entry):
			in.problems = append(in.problems, fmt.Sprintf("%q is %s in the file, and must be %s", e.Name, e.Type(), want.Type()))
		case e.DType.IsFloat() != want.DType.IsFloat():
			in.conversions = append(in.conversions, fmt.Sprintf("%q is %s in the file, and would be converted to %v", e.Name, e.Type(), want.DType))
		}
		in.takers[e.Name] = append(in.takers[e.Name], want)
	}
	if len(missing) < len(entries) || !in.mayLack(variable) {
		in.missing = append(in.missing, missing...)
	}
}

func (in *intake) mayLack(variable string) bool {
	allowed := in.allowMissing != nil && in.allowMissing(variable)
	return allowed || !in.restoring && strings.HasSuffix("."+variable, ".num_batches_tracked")
}

func (in *intake) fits(e, want tensorfile.Entry) bool {
	if in.restoring {
		return e.Shape.Equal(want.Shape) && (e.DType == want.DType || e.DType.IsFloat() && want.DType.IsFloat())
	}
	return e.DType != 0 && (e.Shape.Equal(want.Shape) || len(want.Shape) == 0 && e.Shape.Equal(tensor.Shape{1}))
}

// checkReplicas refuses a per-device variable that was saved by another number of replicas.
// A mirrored variable may have the name that one more replica would.
func (in *intake) checkReplicas(v *Variable, mirrored map[string]bool) (ok bool) {
	saved, replicas := 0, customdevice.Replicas(v.device)
	for v.typ.Kind == customdevice.PerDevice && in.sources[v.replicaName(saved)] != "" && !mirrored[v.replicaName(saved)] {
		saved++
	}
	if saved == 0 || saved == replicas {
		return true
	}
	for replica := range saved {
		in.skipped[in.sources[v.replicaName(replica)]] = true
	}
	in.problems = append(in.problems, fmt.Sprintf(
		"%q is per-device, with a value for each of %d replicas, and there is no rule to spread those over %d, so restore it on %[2]d", v.name, saved, replicas))
	return false
}

// findExtras comes after every variable has been matched.
func (in *intake) findExtras() {
	in.extras = nil
	if in.ignoreOthers {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(in.stored)) {
		parameter := ownerOf(name)
		isState := in.isCheckpoint && !in.restoring && (in.takes(parameter) || in.takes(parameter+in.job.Result))
		if in.takers[name] == nil && !in.skipped[name] && !isState {
			in.extras = append(in.extras, name)
			in.printed[in.stored[name].Type()] = true
		}
	}
}

// takes reports whether some variable takes what the file has for one of that name.
func (in *intake) takes(name string) bool {
	return in.takers[name] != nil || in.takers[name+"@0"] != nil
}

// ownerOf returns what comes before a name's last dot: a parameter's layer, or the parameter of an optimizer's state.
func ownerOf(name string) string { return name[:max(strings.LastIndexByte(name, '.'), 0)] }

// Take keeps only a fingerprint of an extra, so that the file of a larger model is refused before it fills the memory.
func (in *intake) Take(e tensorfile.Entry, pieces tensorfile.Pieces) error {
	if !slices.ContainsFunc(in.takers[e.Name], func(t taker) bool { return t.spread }) {
		return in.take(e, pieces, in.takers[e.Name])
	}
	sum := crc32.NewIEEE()
	sum.Write([]byte(e.Name))
	defer func() { in.checksum += sum.Sum32() }()
	return in.take(e, func(take func(int, *tensor.Tensor)) error {
		return pieces(func(start int, piece *tensor.Tensor) {
			sum.Write(piece.Bytes())
			take(start, piece)
		})
	}, in.takers[e.Name])
}

// identity is the same in processes that have read their rows from copies of one file.
func (in *intake) identity() string {
	if len(in.parts.Files) > 0 {
		return fmt.Sprintf("a checkpoint with the part %q", in.parts.Files[0])
	}
	return fmt.Sprintf("one with checksum %08x", in.checksum)
}

func (in *intake) allocate(takers []taker) (err error) {
	for _, want := range takers {
		if in.values[want.Name] == nil {
			in.values[want.Name], err = want.zeros()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// take converts each piece as it comes, so no tensor is ever whole in the file's type.
func (in *intake) take(e tensorfile.Entry, pieces tensorfile.Pieces, takers []taker) error {
	if err := in.allocate(takers); err != nil {
		return err
	}
	printer, inexact := newFingerprinter(e), tensor.DType(0)
	err := pieces(func(start int, piece *tensor.Tensor) {
		if in.printed[printer.typ] {
			printer.add(piece)
		}
		for _, want := range takers {
			offset, into := want.rows.start*rowLength(want.Entry), in.values[want.Name]
			first, stop := max(start, offset), min(start+piece.Len(), offset+into.Len())
			if first >= stop {
				continue
			}
			value, stored := elementsOf(into, first-offset, stop-offset), elementsOf(piece, first-start, stop-start)
			kernel.Convert(want.DType, value, e.DType, stored)
			if e.DType != want.DType && !want.DType.IsFloat() && !sameNumbers(want.DType, value, e.DType, stored) {
				inexact = want.DType
			}
		}
	})
	if in.printed[printer.typ] {
		in.prints[e.Name] = printer.fingerprint()
	}
	if inexact != 0 {
		in.problems = append(in.problems, fmt.Sprintf("%q is %v in the file, with a value that %v cannot hold", e.Name, e.DType, inexact))
	}
	return err
}

func elementsOf(t *tensor.Tensor, start, stop int) []byte {
	return t.Bytes()[start*t.DType().Size() : stop*t.DType().Size()]
}

// finish returns what reading has shown to be wrong, once the file is known to be sound.
func (in *intake) finish() error {
	if in.refusal != nil {
		return in.refusal
	}
	problems := slices.Clone(in.problems)
	if others := in.notCopies(); len(others) > 0 {
		problems = append(problems, extrasProblem(others))
	}
	if problems != nil {
		return errMisfit(problems)
	}
	return nil
}

// sameNumbers compares equally many elements of different types.
func sameNumbers(aType tensor.DType, a []byte, bType tensor.DType, b []byte) bool {
	length := len(a) / aType.Size()
	widened := func(into []float64, dtype tensor.DType, data []byte, start int) []float64 {
		count, size := min(len(into), length-start), dtype.Size()
		kernel.Convert(tensor.Float64, memory.Bytes(into[:count]), dtype, data[start*size:][:count*size])
		return into[:count]
	}
	var left, right [512]float64
	for start := 0; start < length; start += len(left) {
		if !slices.Equal(widened(left[:], aType, a, start), widened(right[:], bType, b, start)) {
			return false
		}
	}
	return true
}
