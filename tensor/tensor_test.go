package tensor_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func TestFromTakesScalarsAndNestedSlices(t *testing.T) {
	type label uint8
	for _, c := range []struct {
		value any
		want  string
	}{
		{1.5, "float64[] 1.5"},
		{-3, "int64[] -3"},
		{true, "bool[] true"},
		{[]label{1, 2}, "uint8[2] [1, 2]"},
		{[][]float32{{1, 2}, {3, 4}}, "float32[2,2] [[1, 2], [3, 4]]"},
		{[2][1]int{{5}, {6}}, "int64[2,1] [[5], [6]]"},
		{[1][2]float32{{5, 6}}, "float32[1,2] [[5, 6]]"},
		{[][3]int32{}, "int32[0,3] []"},
		{[][]int8{{}, {}}, "int8[2,0] [[], []]"},
		{[]tensor.F16{tensor.NewF16(0.5)}, "float16[1] [0.5]"},
		{tensor.NewBF16(-2), "bfloat16[] -2"},
	} {
		got := kit.Must(tensor.From(c.value))
		kit.Equal(t, fmt.Sprintf("%v%v %v", got.DType(), got.Shape(), got), c.want)
	}
}

func TestBadInputIsAnOrdinaryError(t *testing.T) {
	type loop []loop
	errOf := func(_ any, err error) error { return err }
	vector := kit.Must(tensor.New([]float32{1, 2}))
	for want, err := range map[string]error{
		"ragged: the part at [1,1]": errOf(tensor.From([][][]int{{{1}, {2}}, {{3}, {4, 5}}})),
		"from string":               errOf(tensor.From("1")),
		"from []interface":          errOf(tensor.From([]any{1})),
		"loop":                      errOf(tensor.From(loop{})),
		"nil or zero":               errOf(tensor.From((*tensor.Tensor)(nil))),
		"negative length":           errOf(tensor.Zeros(tensor.Float32, 2, -1)),
		"overflows":                 errOf(tensor.Zeros(tensor.Float32, 0, math.MaxInt/2, 3)),
		"not an element type":       errOf(tensor.Zeros(0)),
		"needs 4 float32 values":    errOf(tensor.New([]float32{1, 2, 3}, 2, 2)),
		"float32, not int32":        errOf(tensor.Values[int32](vector)),
		"not one":                   errOf(tensor.Item[float32](vector)),
		"no rows 1 to 3":            errOf(vector.Rows(1, 3)),
		"aligned":                   errOf(tensor.WrapBytes(tensor.Float32, nil, vector.Bytes()[1:5])),
	} {
		kit.Error(t, err, tensor.InvalidArgument, want)
	}
	kit.Error(t, errOf(tensor.Zeros(tensor.Float64, 1<<25, 1<<25)), tensor.ResourceExhausted)
}

func TestOnlyTheNoCopyFormsShareMemory(t *testing.T) {
	values := []int32{1, 2}
	copied, shared := kit.Must(tensor.New(values)), kit.Must(tensor.Wrap(values))
	values[0] = 9
	kit.Must(tensor.Values[int32](copied))[1] = 9
	copied.Shape()[0] = 9
	kit.Equal(t, []string{copied.String(), shared.String()}, []string{"[1, 2]", "[9, 2]"})
}

func TestLongValuesAreCut(t *testing.T) {
	for _, shape := range []tensor.Shape{{1000}, {100, 100}, {1 << 40, 0}} {
		if text := kit.Must(tensor.Zeros(tensor.Int8, shape...)).String(); len(text) > 120 || !strings.Contains(text, "...") {
			t.Errorf("shape %v prints as %s", shape, text)
		}
	}
}

func TestBFloat16RoundsToNearestEven(t *testing.T) {
	for x, want := range map[float32]float32{257: 256, 259: 260, 257.5: 258, math.MaxFloat32: float32(math.Inf(1))} {
		kit.Equal(t, tensor.NewBF16(x).Float32(), want)
	}
	if nan := tensor.NewBF16(math.Float32frombits(0x7f800001)).Float32(); !math.IsNaN(float64(nan)) {
		t.Errorf("a NaN became %v", nan)
	}
}

func TestCodeOfFindsTheOutermostCode(t *testing.T) {
	inner := tensor.Errorf(tensor.NotFound, "gone")
	for want, err := range map[tensor.Code]error{
		0:                       nil,
		tensor.NotFound:         fmt.Errorf("x: %w", inner),
		tensor.Aborted:          tensor.Errorf(tensor.Aborted, "x: %w", inner),
		tensor.Canceled:         context.Canceled,
		tensor.DeadlineExceeded: context.DeadlineExceeded,
		tensor.Unknown:          errors.New("x"),
	} {
		kit.Equal(t, tensor.CodeOf(err), want)
	}
}
