package tabular

import (
	"math"
	"slices"
	"unicode/utf8"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

type encoding string

const (
	numbers    encoding = "numbers"
	categories encoding = "categories"
	oneHot     encoding = "one-hot"
	classes    encoding = "classes"
	hashed     encoding = "hashed"
	ids        encoding = "ids"
)

const maxLength = 1 << 24

// A part is one column of a field, with all that has been learned of it. Saved encoders hold it as JSON.
type part struct {
	Column    string   `json:"column"`
	Encoding  encoding `json:"encoding"`
	List      bool     `json:"list,omitempty"`
	Separator string   `json:"separator,omitempty"`
	Length    int      `json:"length,omitempty"` // of lists, or 0 if it varies
	Count     int      `json:"count,omitempty"`  // of ids that have no vocabulary

	Standardize bool      `json:"standardize,omitempty"`
	FillMean    bool      `json:"fill_mean,omitempty"`
	Fill        *float64  `json:"fill,omitempty"`
	Mean        []float64 `json:"mean,omitempty"` // for each place in a list
	Deviation   []float64 `json:"deviation,omitempty"`

	Vocabulary          []string `json:"vocabulary,omitempty"`
	minCount, maxValues int
	index               map[string]int64 // the id of each value in the vocabulary
}

func (p *part) hasVocabulary() bool {
	return p.Encoding == categories || p.Encoding == oneHot || p.Encoding == classes
}

func (p *part) hasMoments() bool { return p.Standardize || p.FillMean }

// ragged reports whether the part is a list of ids whose length varies.
func (p *part) ragged() bool {
	return p.List && p.Length == 0 && p.Encoding != numbers && p.Encoding != oneHot
}

// width returns the number of elements in a row, unless the part is ragged.
func (p *part) width() int {
	if p.Encoding == oneHot {
		return len(p.Vocabulary)
	}
	return max(p.Length, 1)
}

// firstID returns the id of the vocabulary's first value.
func (p *part) firstID() int {
	if p.Encoding == classes {
		return 0
	}
	return 1
}

// idCount returns the number of ids that the part can give, or 0 if it gives none or has no limit.
func (p *part) idCount() int {
	if p.Encoding == categories || p.Encoding == classes {
		return p.firstID() + len(p.Vocabulary)
	}
	return p.Count
}

// check refuses choices that do not go together.
func (p *part) check(dtype tensor.DType) error {
	var problem string
	switch {
	case !p.hasVocabulary() && p.Encoding != numbers && p.Encoding != hashed && p.Encoding != ids:
		problem = "its encoding is unknown; use the release that saved it"
	case !utf8.ValidString(p.Column) || !utf8.ValidString(p.Separator):
		problem = "its name or separator is not UTF-8; change it"
	case p.Encoding != numbers && (p.hasMoments() || p.Fill != nil):
		problem = "only numbers can be standardized or filled; do that to them before Concat"
	case p.hasMoments() && !dtype.IsFloat():
		problem = "a mean needs a type of floats; choose one with As"
	case p.Fill != nil && !holds(dtype, *p.Fill):
		problem = "its type cannot hold the value for missing numbers; fill with another"
	case p.minCount < 0 || p.maxValues < 0 || p.minCount+p.maxValues > 0 && p.Encoding != categories && p.Encoding != oneHot:
		problem = "MinCount and MaxValues take positive limits, and only for Categories and OneHot"
	case p.Count < 0 || p.Encoding == hashed && p.Count < 2:
		problem = "its count of ids is too small; allow for 2 or more, since 0 is for padding"
	case p.Length < 0 || p.Length > maxLength || p.Length > 0 && (!p.List || p.Encoding == oneHot):
		problem = "a length is for lists of numbers or ids, and is at most 16,777,216"
	case p.List && p.Encoding == classes:
		problem = "a row has one class, not a list; use OneHot for several"
	default:
		return nil
	}
	return invalid.Argument("column %q: %s", p.Column, problem)
}

// prepare checks what has been learned or loaded, and makes the index.
func (p *part) prepare(dtype tensor.DType) error {
	if int64(p.idCount())-1 > largestInteger(dtype) {
		return invalid.Argument("column %q: %v cannot hold its %d ids; choose a wider type with As", p.Column, dtype, p.idCount())
	}
	if p.Encoding == numbers && p.List && p.Length == 0 {
		return invalid.Argument("column %q has no list that shows their length; state it with Length", p.Column)
	}
	if p.hasMoments() {
		whole := len(p.Mean) == p.width() && len(p.Deviation) == p.width()
		if !whole || slices.ContainsFunc(p.Deviation, func(x float64) bool { return !(x > 0) || math.IsInf(x, 0) }) {
			return invalid.Argument("column %q has no finite mean and deviation; check it for huge or infinite numbers", p.Column)
		}
		for place := range p.Mean {
			if p.Fill != nil && !holds(dtype, p.scaled(*p.Fill, place)) {
				return invalid.Argument("column %q: %v cannot hold the value for missing numbers once it is standardized; fill with another", p.Column, dtype)
			}
		}
	}
	p.index = make(map[string]int64, len(p.Vocabulary))
	for i, value := range p.Vocabulary {
		p.index[value] = int64(p.firstID() + i)
	}
	_, empty := p.index[""]
	if empty || len(p.index) < len(p.Vocabulary) || len(p.index) > 0 && !p.hasVocabulary() {
		return invalid.Argument("column %q has a vocabulary with an empty or repeated value, or one that it does not use; learn it again", p.Column)
	}
	return nil
}

// scaled returns what a field of floats gives for the number at a place in a list. NaN stands for a missing one.
func (p *part) scaled(x float64, place int) float64 {
	if math.IsNaN(x) {
		if p.FillMean {
			x = p.Mean[place]
		} else {
			x = *p.Fill
		}
	}
	if p.Standardize {
		return (x - p.Mean[place]) / p.Deviation[place]
	}
	return x
}

// largestInteger returns the number up to which a type holds every whole one, within the range of int64.
func largestInteger(dtype tensor.DType) int64 {
	switch dtype {
	case tensor.Bool:
		return 1
	case tensor.Int8, tensor.Int16, tensor.Int32:
		return 1<<(8*dtype.Size()-1) - 1
	case tensor.Uint8, tensor.Uint16, tensor.Uint32:
		return 1<<(8*dtype.Size()) - 1
	case tensor.BFloat16:
		return 1 << 8
	case tensor.Float16:
		return 1 << 11
	case tensor.Float32:
		return 1 << 24
	case tensor.Float64:
		return 1 << 53
	}
	return math.MaxInt64
}

func smallestInteger(dtype tensor.DType) int64 {
	switch dtype {
	case tensor.Int8, tensor.Int16, tensor.Int32, tensor.Int64:
		return -largestInteger(dtype) - 1
	}
	return 0
}

// overflow returns the least number that a type of floats rounds to infinity.
func overflow(dtype tensor.DType) float64 {
	switch dtype {
	case tensor.Float16:
		return 0x1p16 - 0x1p4
	case tensor.BFloat16:
		return 0x1p128 - 0x1p119
	case tensor.Float32:
		return 0x1p128 - 0x1p103
	}
	return math.Inf(1)
}

// holds reports whether a type has the finite number, or if it is of floats, one near it.
func holds(dtype tensor.DType, x float64) bool {
	if dtype.IsFloat() {
		return math.Abs(x) < overflow(dtype)
	}
	return x == math.Trunc(x) && x >= float64(smallestInteger(dtype)) && x < float64(largestInteger(dtype))+1
}
