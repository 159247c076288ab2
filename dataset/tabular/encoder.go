package tabular

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// An Encoder turns rows into tensors, always in the same way. Its fields are counted from 0, in the order in which [Learn] got
// them. It is safe for concurrent use. Its JSON is exact, and the same for equal encoders.
type Encoder struct{ fields []Field }

var errNoFields = invalid.Argument("an encoder needs at least one field; make it with tabular.Learn, or read it from JSON")

// A FieldInfo is what a model needs to know of a field.
type FieldInfo struct {
	Columns []string
	DType   tensor.DType
	// Shape is that of one row's value: empty for a scalar, and otherwise its width, or -1 for lists whose length varies.
	Shape tensor.Shape
	// IDs is the number of classes, or of rows that an embedding needs. It is the largest of the columns', and 0 if none has one.
	IDs int
	// Names has the value of each class, id or one-hot place, if the field is one column with a vocabulary. Id 0 of categories is "".
	Names []string
	// Learned says that its values depend on a vocabulary, a mean or a deviation of the data that the encoder was learned from.
	Learned bool
	// Parts describes each of the columns in turn, if the field joins several.
	Parts []FieldInfo
}

// Fields describes the encoder's fields.
func (e *Encoder) Fields() []FieldInfo {
	if e == nil {
		return nil
	}
	infos := make([]FieldInfo, len(e.fields))
	for i, f := range e.fields {
		infos[i] = f.info()
	}
	return infos
}

func (f *Field) info() FieldInfo {
	info := FieldInfo{DType: f.dtype, Shape: f.shape()}
	for i, p := range f.parts {
		info.Columns = append(info.Columns, p.Column)
		info.IDs = max(info.IDs, p.idCount())
		info.Learned = info.Learned || p.hasVocabulary() || p.hasMoments()
		if len(f.parts) > 1 {
			alone := Field{dtype: f.dtype, parts: f.parts[i : i+1]}
			info.Parts = append(info.Parts, alone.info())
		}
	}
	if len(f.parts) == 1 {
		info.Names = slices.Clone(f.parts[0].Vocabulary)
		if f.parts[0].Encoding == categories {
			info.Names = slices.Insert(info.Names, 0, "")
		}
	}
	return info
}

func (f *Field) shape() tensor.Shape {
	first := &f.parts[0]
	switch {
	case first.ragged():
		return tensor.Shape{-1}
	case !f.joined && !first.List && first.Encoding != oneHot:
		return tensor.Shape{}
	}
	width := 0
	for i := range f.parts {
		width += f.parts[i].width()
	}
	return tensor.Shape{width}
}

// check refuses fields whose choices do not go together.
func (e *Encoder) check() error {
	if e == nil || len(e.fields) == 0 {
		return errNoFields
	}
	for i, f := range e.fields {
		switch {
		case len(f.parts) == 0 || len(f.parts) > 1 && !f.joined:
			return invalid.Argument("field %d has %d columns; give it one, or join several with tabular.Concat", i, len(f.parts))
		case f.dtype < tensor.Bool || f.dtype > tensor.Float64:
			return invalid.Argument("field %d has no one type; choose it with As", i)
		}
		for _, p := range f.parts {
			if err := p.check(f.dtype); err != nil {
				return err
			}
			if p.ragged() && len(f.parts) > 1 {
				return invalid.Argument("column %q has lists of any length, so it cannot be joined to others; give it a Length, or a field of its own", p.Column)
			}
		}
	}
	return nil
}

func (e *Encoder) prepare() error {
	for _, f := range e.fields {
		for i := range f.parts {
			if err := f.parts[i].prepare(f.dtype); err != nil {
				return err
			}
		}
	}
	return nil
}

const version = 1

type savedEncoder struct {
	Version int          `json:"version"`
	Fields  []savedField `json:"fields"`
}

type savedField struct {
	Type    string `json:"type"`
	Joined  bool   `json:"joined,omitempty"`
	Columns []part `json:"columns"`
}

// MarshalJSON implements [json.Marshaler].
func (e Encoder) MarshalJSON() ([]byte, error) {
	if err := e.check(); err != nil {
		return nil, err
	}
	saved := savedEncoder{Version: version}
	for _, f := range e.fields {
		saved.Fields = append(saved.Fields, savedField{f.dtype.String(), f.joined, f.parts})
	}
	return json.Marshal(saved)
}

// UnmarshalJSON implements [json.Unmarshaler]. It leaves the encoder as it was if the data is not that of a whole one.
func (e *Encoder) UnmarshalJSON(data []byte) error {
	if e == nil {
		return invalid.Argument("the encoder is nil; read the JSON into new(tabular.Encoder)")
	}
	var saved savedEncoder
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&saved)
	if saved.Version > version {
		return tensor.Errorf(tensor.Unimplemented, "the encoder has version %d, and this release reads up to %d; use a later one", saved.Version, version)
	}
	var loaded *Encoder
	if err == nil {
		loaded, err = saved.encoder()
	}
	if err != nil {
		return tensor.Errorf(tensor.DataLoss, "the saved encoder is damaged: %w", err)
	}
	*e = *loaded
	return nil
}

func (s *savedEncoder) encoder() (*Encoder, error) {
	if s.Version != version {
		return nil, invalid.Argument("it has no version")
	}
	e := &Encoder{}
	for _, saved := range s.Fields {
		f := Field{joined: saved.Joined, parts: saved.Columns}
		for dtype := tensor.Bool; dtype <= tensor.Float64; dtype++ {
			if dtype.String() == saved.Type {
				f.dtype = dtype
			}
		}
		e.fields = append(e.fields, f)
	}
	if err := e.check(); err != nil {
		return nil, err
	}
	return e, e.prepare()
}
