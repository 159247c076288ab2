package variable

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// Format 2 is for sharded variables. Each process writes a file of its own rows, in which w@512 is those of w from row 512 on.
// Once all have, the first writes the checkpoint's own file, which holds the other variables and a list of the parts. So a
// checkpoint is there whole or not at all. Each save names its parts anew, so those of one that was cut short are never used.

// A partList is what a checkpoint's own file says of its parts. Its JSON is part of the format.
type partList struct {
	Files     []string                  `json:"files"`
	Variables map[string]listedVariable `json:"variables"`
}

type listedVariable struct {
	DType  string       `json:"dtype"` // as safetensors names it
	Shape  tensor.Shape `json:"shape"`
	Starts []int        `json:"starts"` // the first row in each file, and then the number of rows
}

const partPrefix = "part-"

func partName(step int, save string, process int) string {
	return fmt.Sprintf("%s%09d-%s-%d%s", partPrefix, step, save, process, nameSuffix)
}

// stepOfPart reports whether a name is one that partName gives.
func stepOfPart(name string) (step int, ok bool) {
	fields := strings.Split(strings.TrimSuffix(name, nameSuffix), "-")
	if len(fields) != 4 {
		return 0, false
	}
	step, stepErr := strconv.Atoi(fields[1])
	process, processErr := strconv.Atoi(fields[3])
	return step, stepErr == nil && processErr == nil && name == partName(step, fields[2], process)
}

func rowsName(variable string, first int) string { return variable + "@" + strconv.Itoa(first) }

// A contribution is what a process tells the others before it writes its part.
type contribution struct {
	Save   string         // the first process's counts
	Starts map[string]int // its first row of each variable
}

func (s *saving) writeInParts(ctx context.Context) error {
	own := contribution{Save: strings.ToLower(rand.Text()[:10]), Starts: map[string]int{}}
	for name, v := range s.sharded {
		own.Starts[name] = v.firstRow(v.first)
	}
	all, err := job.Gather(ctx, s.processes, job.Parts, own, nil)
	if err != nil {
		return err
	}
	list, name := s.list(all), partName(s.step, all[0].Save, job.Rank(s.processes))
	err = s.store.Write(ctx, name, func(w io.Writer) error { return s.writePart(ctx, name, w) })
	if err != nil {
		err = fmt.Errorf("saving a part of the checkpoint of step %d: %w", s.step, err)
	}
	answers, err := job.Tally(ctx, s.processes, job.PartSaved, false, err)
	if err == nil {
		var mayCount bool
		if job.IsFirst(s.processes) {
			mayCount, err = s.publishList(ctx, list)
		}
		answers, err = job.Tally(ctx, s.processes, job.Saved, mayCount, err)
	}
	if answers != nil && !answers[0] { // only the first process can say that no checkpoint needs this part
		_ = s.store.Delete(context.WithoutCancel(ctx), name) // a later save would try again
	}
	return err
}

// publishList also reports whether the store has begun to write, which may take effect even if it fails.
func (s *saving) publishList(ctx context.Context, list partList) (mayCount bool, _ error) {
	text, _ := json.Marshal(list) // which is plain
	s.metadata[formatKey], s.metadata[partsKey] = partsFormat, string(text)
	s.entries = slices.DeleteFunc(s.entries, func(e tensorfile.Entry) bool { return s.whole[e.Name].IsZero() })
	var begun atomic.Bool // a store may call write on any goroutine
	err := s.publish(ctx, s.step, list.Files, func(w io.Writer) error {
		begun.Store(true)
		return s.writer(ctx, s.metadata)(w)
	})
	return err == nil || begun.Load(), err
}

func (s *saving) list(all []contribution) partList {
	list := partList{Variables: map[string]listedVariable{}}
	for process := range all {
		list.Files = append(list.Files, partName(s.step, all[0].Save, process))
	}
	for name, v := range s.sharded {
		listed := listedVariable{DType: tensorfile.TypeName(v.parts[0].DType()), Shape: v.shape}
		for _, other := range all {
			listed.Starts = append(listed.Starts, other.Starts[name])
		}
		listed.Starts = append(listed.Starts, v.shape[0])
		list.Variables[name] = listed
	}
	return list
}

func (s *saving) writePart(ctx context.Context, name string, w io.Writer) error {
	header, variables := newHeader(map[string]string{formatKey: partsFormat, partKey: name}), map[string]tensorfile.Entry{}
	for _, e := range s.entries {
		if v, ok := s.sharded[e.Name]; ok {
			own := rowsOf(e, rowRange{v.firstRow(v.first), v.firstRow(v.first + len(v.parts))})
			header.Entries, variables[own.Name] = append(header.Entries, own), e
		}
	}
	return tensorfile.WriteSafetensors(w, header, true, func(own tensorfile.Entry, write func([]byte) error) error {
		return s.writeOwn(ctx, variables[own.Name], write)
	})
}

// A rowRange is the rows from start up to stop. A scalar counts as one row.
type rowRange struct{ start, stop int }

func allRows(e tensorfile.Entry) rowRange { return rowRange{0, e.Shape[:min(len(e.Shape), 1)].Len()} }

func (r rowRange) within(other rowRange) rowRange {
	start := max(r.start, other.start)
	return rowRange{start, max(start, min(r.stop, other.stop))}
}

func (r rowRange) len() int { return r.stop - r.start }

// rowLength returns the elements in a row of an entry.
func rowLength(e tensorfile.Entry) int { return e.Shape[min(len(e.Shape), 1):].Len() }

// rowsOf returns the entry that a part has for some rows of a variable.
func rowsOf(e tensorfile.Entry, rows rowRange) tensorfile.Entry {
	return tensorfile.Entry{Name: rowsName(e.Name, rows.start), DType: e.DType, Shape: slices.Concat([]int{rows.len()}, e.Shape[1:])}
}

// rowsIn returns those of the variable that one of the files has.
func (v listedVariable) rowsIn(file int) rowRange { return rowRange{v.Starts[file], v.Starts[file+1]} }

// parsePartList also returns an entry for each variable, as one file of them all would have.
func parsePartList(text string) (list partList, entries []tensorfile.Entry, _ error) {
	sound := json.Unmarshal([]byte(text), &list) == nil
	for _, name := range list.Files {
		_, isPart := stepOfPart(name)
		sound = sound && isPart && filepath.Base(name) == name
	}
	for name, v := range list.Variables {
		e := tensorfile.Entry{Name: name, DType: tensorfile.TypeNamed(v.DType), Shape: v.Shape}
		_, err := e.Shape.Bytes(e.DType)
		sound = sound && err == nil && len(v.Shape) > 0 && len(v.Starts) == len(list.Files)+1 && slices.IsSorted(v.Starts) &&
			v.Starts[0] == 0 && v.Starts[len(list.Files)] == v.Shape[0]
		entries = append(entries, e)
	}
	if !sound {
		return partList{}, nil, tensor.Errorf(tensor.DataLoss, "its list of parts makes no sense; get a sound copy")
	}
	return list, entries, nil
}

// readParts comes after a checkpoint's own file. It reads those that have rows which this process needs.
func (in *intake) readParts(open func(name string) (io.ReadCloser, error)) error {
	for file, name := range in.parts.Files {
		part := partReader{in, name, map[string]listedRows{}}
		for variable, v := range in.parts.Variables {
			isNeeded := func(t taker) bool { return t.rows.within(v.rowsIn(file)).len() > 0 }
			if whole := in.stored[variable]; slices.ContainsFunc(in.takers[variable], isNeeded) {
				part.needed[rowsOf(whole, v.rowsIn(file)).Name] = listedRows{whole, v.rowsIn(file)}
			}
		}
		if len(part.needed) == 0 {
			continue
		}
		err := readWith(func() (io.ReadCloser, error) { return open(name) }, func(r io.Reader) error { return tensorfile.ReadChosen(r, true, formatKey, part) })
		if err != nil {
			return inPart(name, err)
		}
	}
	return nil
}

// inPart makes a part that is missing damage to its checkpoint.
func inPart(name string, err error) error {
	if tensor.CodeOf(err) == tensor.NotFound {
		return tensor.Errorf(tensor.DataLoss, "its part %q is missing; keep all the files of a checkpoint together", name)
	}
	return fmt.Errorf("its part %q: %w", name, err)
}

// A partReader is the [tensorfile.Chooser] of a part.
type partReader struct {
	*intake
	file   string
	needed map[string]listedRows // by their names in the part
}

// listedRows are some of a variable's.
type listedRows struct {
	whole tensorfile.Entry
	rows  rowRange
}

func (l listedRows) checkIn(file string, h tensorfile.Header) error {
	if saved := h.Metadata[partKey]; saved != file {
		return tensor.Errorf(tensor.DataLoss, "it was saved as %q; get the files of one save, under their own names", saved)
	}
	want := rowsOf(l.whole, l.rows)
	if !slices.ContainsFunc(h.Entries, func(e tensorfile.Entry) bool { return e.Name == want.Name && e.Type() == want.Type() }) {
		return tensor.Errorf(tensor.DataLoss, "it lacks %q as %s; get the files of one save", want.Name, want.Type())
	}
	return nil
}

func (p partReader) Choose(h tensorfile.Header) (map[string]bool, error) {
	chosen := map[string]bool{}
	for name, rows := range p.needed {
		if err := rows.checkIn(p.file, h); err != nil {
			return nil, err
		}
		chosen[name] = true
	}
	return chosen, nil
}

func (p partReader) Take(e tensorfile.Entry, pieces tensorfile.Pieces) error {
	listed := p.needed[e.Name]
	return p.take(listed.whole, shifted(pieces, listed.rows.start*rowLength(e)), p.takers[listed.whole.Name])
}

// shifted returns pieces whose positions are so many elements further on.
func shifted(pieces tensorfile.Pieces, by int) tensorfile.Pieces {
	return func(take func(int, *tensor.Tensor)) error {
		return pieces(func(start int, piece *tensor.Tensor) { take(by+start, piece) })
	}
}
