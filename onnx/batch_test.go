package onnx_test

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

// A batchCase is a model of x, which is [examples, 4, 6].
type batchCase struct {
	name  string
	mixes string // the first output of the node that needs other examples, if one does
	lines []string
}

var batchCases = []batchCase{
	{"heads that share the batch's axis", "", []string{
		"w ~ 3,3", "three : 4,-1,3", "t = Transpose x perm=1,0,2", "heads = Reshape t three", "p = MatMul heads w",
		"flat : -1,6", "rows = Reshape p flat", "v ~ 6,6", "q = Gemm rows v", "back : 4,-1,6", "r = Reshape q back", "y = Transpose r perm=1,0,2",
	}},
	{"shapes that are computed", "", []string{
		"w ~ 24,2", "n = Shape x end=1", "rest : -1,", "shape = Concat n rest axis=0", "flat = Reshape x shape", "y = MatMul flat w",
	}},
	{"a token for each example", "", []string{
		"token ~ 1,1,6", "n = Shape x end=1", "ones : 1,1", "shape = Concat n ones axis=0", "tokens = Expand token shape", "y = Concat tokens x axis=1",
	}},
	{"a first state of zeros", "", []string{
		"w ~ 1,8,6", "r ~ 1,8,2", "n = Shape x end=1", "one : 1,", "two : 2,", "shape = Concat one n two axis=0", "zeros = ConstantOfShape shape",
		"t = Transpose x perm=1,0,2", "all, last = LSTM t w r _ _ zeros zeros hidden_size=2", "zero : 0", "y = Gather last zero",
	}},
	{"indices that count through the batch", "", []string{
		"w ~ 6", "zero : 0", "one : 1", "four : 4", "shape = Shape x", "n = Gather shape zero", "examples = Range zero n one", "starts = Mul examples four",
		"last : 1,", "column = Unsqueeze starts last", "places : 3,0", "indices = Add column places", "rows = Flatten x axis=2", "picked = Gather rows indices", "y = Mul picked w",
	}},
	{"a mean over the batch", "centre", []string{"w ~ 6", "scaled = Mul x w", "first : 0,", "centre = ReduceMean scaled first", "y = Sub scaled centre"}},
	{"all pairs", "pairs", []string{"w ~ 24,3", "flat = Flatten x", "z = MatMul flat w", "pairs = Gemm z z transB=1", "y = MatMul pairs z"}},
	{"a reversal", "y", []string{"w ~ 6", "scaled = Mul x w", "from : -1,", "to : -99,", "first : 0,", "y = Slice scaled from to first from"}},
	{"a softmax over the batch", "y", []string{"w ~ 6", "scaled = Mul x w", "y = Softmax scaled axis=0"}},
	{"each example's place", "y", []string{
		"w ~ 6", "zero : 0", "one : 1", "shape = Shape x", "n = Gather shape zero", "examples = Range zero n one", "axes : 1,2",
		"places = Unsqueeze examples axes", "floats = Cast places to=1", "scaled = Mul x w", "y = Add scaled floats",
	}},
}

func TestShardsGiveWhatTheWholeBatchDoes(t *testing.T) {
	one := kit.CPU(t, 0)
	for _, c := range batchCases {
		t.Run(c.name, func(t *testing.T) {
			source := modelOf(20, "x float32 ?,4,6 -> y", c.lines...)
			whole := source.load(t, one)
			for _, replicas := range []int{1, 3} {
				d := kit.Parallel(t, replicas)
				m := source.load(t, d)
				for _, rows := range []int{1, 2, 7} {
					x := random(9, rows, 4, 6)
					near(t, mustCall(t, d, m, sharded, x), mustCall(t, one, whole, mirrored, x))
					near(t, gradients(t, d, m, sharded, x), gradients(t, one, whole, mirrored, x))
					if gathers := opsOf(t, d, m, ops.Inference, x)["AllGather"]; c.mixes == "" && gathers > 0 {
						t.Errorf("%d rows take %d collectives", rows, gathers)
					}
				}
			}
		})
	}
}

func TestAFixedBatchIsRepeatedOrRefused(t *testing.T) {
	one, three := kit.CPU(t, 0), kit.Parallel(t, 3)
	x := random(9, 7, 4, 6)
	for _, c := range batchCases {
		t.Run(c.name, func(t *testing.T) {
			free := modelOf(20, "x float32 ?,4,6 -> y", c.lines...).load(t, one)
			for fixed := 1; fixed <= 2; fixed++ {
				source := modelOf(20, fmt.Sprintf("x float32 %d,4,6 -> y", fixed), c.lines...)
				m := source.load(t, three)
				own := kit.Must(x.Rows(0, fixed))
				near(t, mustCall(t, three, m, sharded, own), mustCall(t, one, free, mirrored, own))
				got, err := call(t, three, m, sharded, x)
				switch {
				case c.mixes == "":
					kit.OK(t, err)
					near(t, got, mustCall(t, one, free, mirrored, x))
					near(t, mustCall(t, one, source.load(t, one), mirrored, x), got)
					near(t, gradients(t, three, m, sharded, x), gradients(t, one, free, mirrored, x))
				case fixed == 2:
					kit.Error(t, err, tensor.InvalidArgument, `node "at `+c.mixes+`"`, "free batch axis", "batches of 2")
				case err == nil: // a model for one example has none to mix it with
					for row := range 7 {
						near(t, []*tensor.Tensor{kit.Must(got[0].Rows(row, row+1))}, mustCall(t, one, free, mirrored, kit.Must(x.Rows(row, row+1))))
					}
				}
			}
		})
	}
}

func TestABatchMayBeEmpty(t *testing.T) {
	d := kit.Parallel(t, 2)
	m := modelOf(20, "x float32 ?,4,6 -> y", batchCases[1].lines...).load(t, d)
	kit.Equal(t, mustCall(t, d, m, sharded, random(0, 0, 4, 6))[0].Shape(), tensor.Shape{0, 2})
}

func TestMicroBatchesAreRefusedOnlyIfTheyWouldChangeTheResult(t *testing.T) {
	cases := append(slices.Clone(batchCases[:6]), batchCase{"a division by the batch's size", "y", []string{
		"w ~ 6", "n = Shape x end=1", "size = Cast n to=1", "scaled = Mul x w", "y = Div scaled size",
	}}, batchCase{"dropout after a reshape", "", []string{
		"w ~ 24", "n = Shape x end=1", "rest : -1,", "shape = Concat n rest axis=0", "flat = Reshape x shape",
		"half : 0.5", "yes : true", "dropped = Dropout flat half yes", "y = Mul dropped w",
	}})
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			loss := func(microBatch int) (float64, error) {
				m := modelOf(20, "x float32 ?,4,6 -> y", c.lines...).load(t, kit.Parallel(t, 2))
				done, err := train.Fit(t.Context(), train.Job{
					Data: kit.Must(dataset.NewTable([]any{random(9, 7, 4, 6)}, 7)), Optimizer: kit.Must(train.NewSGD(t.Context(), m.Variables())),
					Schedule: train.Constant(0.1), Steps: 3, MicroBatch: microBatch,
					Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Abs(s, m.Forward(s, in[0])) },
				})
				return done.Loss, err
			}
			got, err := loss(3)
			if c.mixes != "" {
				kit.Error(t, err, tensor.InvalidArgument, "spans one micro-batch")
			} else if want := kit.Must(loss(0)); err != nil || math.Abs(got-want) > 1e-5 {
				t.Errorf("the loss is %v (%v), want %v", got, err, want)
			}
		})
	}
}

// Each node of a random chain sees its input stored in whatever way the nodes before it have left it. As a model of its own,
// it sees it as it is.
func TestHowAValueIsStoredChangesNoResult(t *testing.T) {
	one, three := kit.CPU(t, 0), kit.Parallel(t, 3)
	for seed := range uint64(kit.Size(600, 60)) {
		rng := rand.New(rand.NewPCG(seed, 0))
		x := random(seed, 1+rng.IntN(4), 2, 1+rng.IntN(3), 6)
		var chain []string
		want, name := []*tensor.Tensor{x}, "x"
		for i := range 6 {
			next := fmt.Sprint("y", i)
			lines := randomNode(rng, name, next, want[0].Shape())
			alone := modelOf(20, fmt.Sprintf("%s float32 %s -> %s", name, strings.Repeat("?,", len(want[0].Shape())), next), lines...)
			alone.Graph.Initializers = modelOf(20, "->", append(slices.Clone(chain), lines...)...).Graph.Initializers
			want, name, chain = mustCall(t, one, alone.load(t, one), mirrored, want...), next, append(chain, lines...)
		}
		got, err := call(t, three, modelOf(20, "x float32 ?,?,?,? -> "+name, chain...).load(t, three), sharded, x)
		if err = cmp.Or(err, agree(got, want, 1e-4, 1e-5)); err != nil {
			t.Fatalf("seed %d, for %v: %v\n%s", seed, x.Shape(), err, strings.Join(chain, "\n"))
		}
	}
}

func randomNode(rng *rand.Rand, in, out string, shape tensor.Shape) []string {
	list := func(values ...int) string {
		return strings.Trim(strings.ReplaceAll(fmt.Sprint(values), " ", ","), "[]") + ","
	}
	axis := rng.IntN(len(shape))
	with := func(op, constant string, more ...any) []string {
		return []string{out + "c " + constant, fmt.Sprintf("%s = %s %s %[1]sc %[4]s", out, op, in, fmt.Sprint(more...))}
	}
	switch rng.IntN(10) {
	case 0, 1:
		return []string{fmt.Sprintf("%s = Transpose %s perm=%s", out, in, list(rng.Perm(len(shape))...))}
	case 2, 3:
		lengths := slices.Repeat([]int{1}, 2+rng.IntN(3))
		for rest, factor := shape.Len(), 2; rest > 1; factor++ {
			for ; rest%factor == 0; rest /= factor {
				lengths[rng.IntN(len(lengths))] *= factor
			}
		}
		return with("Reshape", ": "+list(lengths...))
	case 4:
		lengths := slices.Clone(shape)
		if i := slices.Index(lengths, 1); i >= 0 {
			lengths[i] = 2
		} else {
			lengths = slices.Insert(lengths, 0, 2)
		}
		return with("Expand", ": "+list(lengths...))
	case 5:
		return with("ReduceSum", ": "+list(axis))
	case 6:
		return with("Gather", ": "+list(rng.IntN(shape[axis]), -1), "axis=", axis)
	case 7:
		return []string{fmt.Sprintf("%s = Concat %s %[2]s axis=%d", out, in, axis)}
	case 8:
		return with("MatMul", "~ "+list(shape[len(shape)-1], 2))
	}
	return with("Add", "~ "+list(shape[axis:]...))
}
