package dataset

import (
	"reflect"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/tensor"
)

const maxValueDepth = 100

// A valueWindow holds a stream's examples before they are mapped. It copies them, since a reader may reuse its memory.
type valueWindow struct {
	examples []example
	size     int64 // about how many bytes they hold
}

// store is as a collator's.
func (w *valueWindow) store(row, index int, values []any) error {
	if row == 0 {
		clear(w.examples)
		w.examples, w.size = w.examples[:0], 0
	}
	w.examples = append(w.examples, example{index, values})
	if err := w.detach(reflect.ValueOf(&w.examples[row].values).Elem(), 0); err != nil {
		return err
	}
	limit := machine.Memory() / 3 // the collector lets as much garbage again pile up
	if w.size > limit {
		return tensor.Errorf(tensor.ResourceExhausted,
			"a window of %d examples takes more than %d bytes, a third of this machine's memory; lower dataset.WithShuffleWindow or the batch size", row+1, limit)
	}
	return nil
}

func (w *valueWindow) swap(i, j int) { w.examples[i], w.examples[j] = w.examples[j], w.examples[i] }

// detach replaces the slices, maps and tensors in a settable value by copies.
func (w *valueWindow) detach(v reflect.Value, depth int) (err error) {
	if depth > maxValueDepth {
		return invalid.Argument("its values are nested more than %d deep; give none that holds itself", maxValueDepth)
	}
	switch v.Kind() {
	case reflect.String:
		w.size += int64(v.Len())
	case reflect.Pointer:
		t, _ := v.Interface().(*tensor.Tensor)
		if t.DType() != 0 {
			w.size += int64(len(t.Bytes()))
			v.Set(reflect.ValueOf(t.Clone()))
		}
	case reflect.Interface:
		if !v.IsNil() {
			var held reflect.Value
			held, err = w.copyOf(v.Elem(), depth)
			v.Set(held)
		}
	case reflect.Slice:
		if !v.IsNil() {
			w.size += int64(v.Len()) * int64(v.Type().Elem().Size())
			v.Set(reflect.AppendSlice(reflect.MakeSlice(v.Type(), 0, v.Len()), v))
		}
		fallthrough
	case reflect.Array:
		isNumbers := v.Type().Elem().Kind() <= reflect.Complex128
		for i := 0; !isNumbers && err == nil && i < v.Len(); i++ {
			err = w.detach(v.Index(i), depth+1)
		}
	case reflect.Struct:
		for i := 0; err == nil && i < v.NumField(); i++ {
			if v.Field(i).CanSet() {
				err = w.detach(v.Field(i), depth+1)
			}
		}
	case reflect.Map:
		if !v.IsNil() {
			err = w.detachMap(v, depth)
		}
	}
	return err
}

func (w *valueWindow) detachMap(v reflect.Value, depth int) error {
	copied := reflect.MakeMapWithSize(v.Type(), v.Len())
	for key, value := range v.Seq2() {
		held, err := w.copyOf(value, depth)
		if err != nil {
			return err
		}
		copied.SetMapIndex(key, held)
	}
	v.Set(copied)
	return nil
}

func (w *valueWindow) copyOf(v reflect.Value, depth int) (reflect.Value, error) {
	w.size += int64(v.Type().Size())
	copied := reflect.New(v.Type()).Elem()
	copied.Set(v)
	return copied, w.detach(copied, depth+1)
}
