package variable

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// Weights are open files that give the first values of variables, one at a time, so that a model is in memory only
// once. nn.Load makes a whole model of them. They are not safe for concurrent use.
type Weights struct {
	path  string                      // of the file that was opened first
	in    *intake                     // nil once they are closed
	files map[string]*tensorfile.File // by path
	homes map[string]*tensorfile.File // of each tensor

	failure error // the first of Read
	rowReader
}

type rowReader = sharded.Reader

// OpenWeights opens what [LoadWeights] takes, unless it is compressed, and follows the same rules. It reads only the
// headers, except that it verifies a checkpoint.
func OpenWeights(path string, options ...LoadOption) (*Weights, error) {
	l, err := newLoader(nil, options)
	if err != nil {
		return nil, err
	}
	w := &Weights{in: l.newIntake(path, false), files: map[string]*tensorfile.File{}, homes: map[string]*tensorfile.File{}}
	w.rowReader = sharded.ReaderOf(w.readRows)
	h, err := w.open(path)
	if err == nil {
		err = w.in.begin(h)
	}
	if err = w.named(cmp.Or(err, w.in.refusal)); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

// open returns the header that one file of all the tensors has, or would have.
func (w *Weights) open(path string) (tensorfile.Header, error) {
	path, isIndex, err := locate(path)
	if err != nil {
		return tensorfile.Header{}, err
	}
	if !isIndex {
		w.path = path
		h, err := w.openFile(path)
		for _, e := range h.Entries {
			w.homes[e.Name] = w.files[path]
		}
		return h, err
	}
	x, files, err := readHeaders(path, w.openFile)
	if err != nil {
		return tensorfile.Header{}, err
	}
	whole, homes, err := x.join(files)
	for name, home := range homes {
		w.homes[name] = w.files[home.path]
	}
	return whole, err
}

func (w *Weights) openFile(path string) (tensorfile.Header, error) {
	if w.files[path] == nil { // an index may spell one path in two ways
		file, err := tensorfile.OpenFile(path, formatKey)
		if err != nil {
			return tensorfile.Header{}, err
		}
		w.files[path] = file
	}
	return w.files[path].Header, nil
}

// Shape returns the shape of what the files hold for a variable of the given name, and whether they hold anything.
func (w *Weights) Shape(name string) (shape tensor.Shape, found bool) {
	if w == nil || w.in == nil {
		return nil, false
	}
	source, found := w.in.sources[name]
	if !found {
		return nil, false
	}
	return slices.Clone(w.in.stored[source].Shape), true
}

// Read returns the value for a variable of the given name, converted to its type, or nil if the files may and do lack it.
// After a failure it only notes what is asked for and fails again, so that [Weights.Check] can name every misfit.
func (w *Weights) Read(name string, dtype tensor.DType, shape ...int) (*tensor.Tensor, error) {
	e := tensorfile.Entry{Name: name, DType: dtype, Shape: slices.Clone(shape)}
	return w.read(taker{Entry: e, rows: allRows(e)})
}

// readRows is [Weights.Read] for only the variable's rows from start up to stop.
func (w *Weights) readRows(name string, whole customdevice.Type, start, stop int) (*tensor.Tensor, error) {
	return w.read(taker{Entry: tensorfile.Entry{Name: name, DType: whole.DType, Shape: whole.Shape()}, rows: rowRange{start, stop}})
}

func (w *Weights) read(want taker) (*tensor.Tensor, error) {
	if w == nil || w.in == nil {
		return nil, errNoWeights
	}
	in, name := w.in, want.Name
	in.match(name, want)
	defer delete(in.values, name)
	if source, found := in.sources[name]; found && w.sound() {
		w.failure = w.take(in.stored[source], want.rows, want)
	}
	if w.failure == nil && !w.sound() {
		w.failure = w.named(in.misfit())
	}
	if w.failure != nil {
		return nil, w.failure
	}
	return in.values[name], nil
}

func (w *Weights) sound() bool {
	return w.failure == nil && w.in.problems == nil && w.in.missing == nil
}

func (w *Weights) take(e tensorfile.Entry, rows rowRange, takers ...taker) error {
	return w.named(w.in.take(e, w.pieces(e, rows), takers))
}

// pieces reads some rows of a stored tensor, from its file or from the parts that have them.
func (w *Weights) pieces(e tensorfile.Entry, rows rowRange) tensorfile.Pieces {
	length := rowLength(e)
	listed, inParts := w.in.parts.Variables[e.Name]
	if !inParts {
		return shifted(w.homes[e.Name].Pieces(e, rows.start*length, rows.stop*length), rows.start*length)
	}
	return func(take func(int, *tensor.Tensor)) error {
		for file, name := range w.in.parts.Files {
			held := listed.rowsIn(file)
			needed, path := held.within(rows), beside(w.path, name)
			if needed.len() == 0 {
				continue
			}
			h, err := w.openFile(path)
			if err == nil {
				err = listedRows{e, held}.checkIn(name, h)
			}
			if err == nil {
				pieces := w.files[path].Pieces(rowsOf(e, held), (needed.start-held.start)*length, (needed.stop-held.start)*length)
				err = shifted(pieces, needed.start*length)(take)
			}
			if err != nil {
				return inPart(name, err)
			}
		}
		return nil
	}
}

// Check comes after the last Read. It returns every way in which the files do not fit what was asked for, which
// includes having other tensors.
func (w *Weights) Check() error {
	if w == nil || w.in == nil {
		return errNoWeights
	}
	in := w.in
	in.findExtras()
	if err := cmp.Or(w.named(in.misfit()), w.failure); err != nil {
		return err
	}
	for _, name := range slices.Concat(in.extras, slices.Sorted(maps.Keys(in.takers))) {
		e := in.stored[name]
		if !in.printed[e.Type()] {
			continue
		}
		if err := w.take(e, allRows(e)); err != nil {
			return err
		}
	}
	return w.named(in.finish())
}

// Close closes the files. Closing again does nothing.
func (w *Weights) Close() {
	if w == nil {
		return
	}
	for _, file := range w.files {
		file.Close()
	}
	*w = Weights{}
}

func (w *Weights) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%q: %w", w.in.name, err)
}

var errNoWeights = invalid.Argument("the weights are nil or closed; open them with variable.OpenWeights")
