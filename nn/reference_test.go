package nn_test

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/catalog"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

// forward is the body of a layer with one input and one output.
func forward(layer nn.Layer) function.Body {
	return func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{layer.Forward(s, in[0])} }
}

// decomposing returns a device that declines every op that has a decomposition.
func decomposing(d customdevice.Device) customdevice.Device {
	return customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if op := catalog.Of(call.Op.Name); op.Decompose != nil && !op.Collective && !op.View {
			return nil, customdevice.ErrDeclined
		}
		return next(ctx, call)
	})
}

// A reference is one case of bench/layer_cases.py.
type reference struct {
	file, name string
	tensors    map[string]*tensor.Tensor
	define     func(b *nn.Builder, name string) function.Body
}

// checkReferences runs each case in a file on even, uneven and empty shards, and through the decompositions of its ops.
// Eager and traced passes must give the same bits, and agree with PyTorch's.
func checkReferences(t *testing.T, file string, define func(b *nn.Builder, name string) function.Body) {
	tensors := kit.Must(dataset.ReadSafetensors(bytes.NewReader(kit.Must(os.ReadFile(file)))))
	unchecked := maps.Clone(tensors)
	maps.DeleteFunc(unchecked, func(key string, _ *tensor.Tensor) bool {
		return !strings.Contains(key, ":out") && !strings.HasSuffix(key, ":gradient") && !strings.HasSuffix(key, ":after")
	})
	for _, key := range slices.Sorted(maps.Keys(tensors)) {
		name, isCase := strings.CutSuffix(key, ":in0")
		if !isCase {
			continue
		}
		r := reference{file, name, tensors, define}
		passed := t.Run(name, func(t *testing.T) {
			for where, d := range map[string]customdevice.Device{
				"one device": kit.CPU(t, 0), "2 replicas": kit.Parallel(t, 2), "4 replicas": kit.Parallel(t, 4),
				"decompositions": kit.Over(t, decomposing(kit.CPU(t, 0)), decomposing(kit.CPU(t, 1)), decomposing(kit.CPU(t, 2)), decomposing(kit.CPU(t, 3))),
			} {
				eager, traced := r.run(t, d, false), r.run(t, d, true)
				for key, got := range eager {
					delete(unchecked, key)
					if diff := cmp.Diff(tensors[key], got, testutil.TensorsWithin(2e-5, 1e-5)); diff != "" {
						t.Errorf("%s on %s:\n%s", key, where, diff)
					}
					if !bytes.Equal(got.Bytes(), traced[key].Bytes()) {
						t.Errorf("%s on %s is %v, but %v when traced", key, where, got, traced[key])
					}
				}
			}
		})
		if !passed {
			return
		}
	}
	kit.Equal(t, slices.Sorted(maps.Keys(unchecked)), nil)
}

// run returns the outputs, gradients and later state of one training pass, under their keys in the file.
func (r reference) run(t *testing.T, d customdevice.Device, traced bool) map[string]*tensor.Tensor {
	model, variables, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) function.Body { return r.define(b, r.name) })
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	kit.OK(t, variable.LoadWeights(t.Context(), r.file, variables, variable.WithOthersIgnored()))

	var keys []string
	inputs := r.numbered("in")
	pass := func(s *ops.Scope, args []ops.Handle) (results []ops.Handle) {
		keys = r.numbered("out")
		tape := autodiff.Record(s)
		results = model(s, slices.Clone(args[:len(inputs)]))
		target := kit.Scalar(s, 0)
		for i, y := range results {
			target = ops.Add(s, target, parallel.Sum(s, ops.Mul(s, y, args[len(inputs)+i])))
		}
		var sources []ops.Source
		differentiate := func(key string, source ops.Source) {
			if r.tensors[key+":gradient"] != nil {
				keys, sources = append(keys, key+":gradient"), append(sources, source)
			}
		}
		for i, key := range inputs {
			differentiate(key, args[i])
		}
		for _, v := range variables {
			differentiate(v.Name(), v)
		}
		results = append(results, autodiff.Gradients(tape, target, sources...)...)
		for _, v := range variables {
			if r.tensors[v.Name()+":after"] != nil {
				keys, results = append(keys, v.Name()+":after"), append(results, v.Read(s))
			}
		}
		return results
	}

	got := map[string]*tensor.Tensor{}
	kit.Run(t, d, func(s *ops.Scope) {
		var args, results []ops.Handle
		for _, key := range slices.Concat(inputs, r.numbered("weights")) {
			args = append(args, parallel.Shard(s, r.tensors[key]))
		}
		if traced {
			results = function.New(r.name, pass).Call(s.In(ops.Training), args...)
		} else {
			results = pass(s.In(ops.Training), args)
		}
		kit.OK(t, s.Err())
		for i, h := range results {
			if h.Type().Kind == customdevice.PerDevice {
				h = parallel.AllGather(s, h)
			}
			value, err := h.Read(t.Context())
			kit.OK(t, err)
			got[keys[i]] = value
		}
	})
	return got
}

// numbered returns the case's keys of one kind, in order.
func (r reference) numbered(kind string) (keys []string) {
	for {
		key := fmt.Sprintf("%s:%s%d", r.name, kind, len(keys))
		if r.tensors[key] == nil {
			return keys
		}
		keys = append(keys, key)
	}
}
