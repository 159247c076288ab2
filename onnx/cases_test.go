package onnx_test

import (
	"archive/zip"
	"cmp"
	"errors"
	"io/fs"
	"os"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/step"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A nodeCase is one of ONNX's own tests of an operator.
type nodeCase struct {
	name            string
	model           []byte
	inputs, outputs [][]byte
}

func nodeCases(t testing.TB) (cases []nodeCase) {
	t.Helper()
	path := os.Getenv("LOCKSTEP_TEST_ONNX")
	if path == "" {
		t.Skip("set LOCKSTEP_TEST_ONNX to a zip archive of ONNX's node cases")
	}
	archive := kit.Must(zip.OpenReader(path))
	defer archive.Close() //nolint:errcheck // it is only read
	for _, folder := range kit.Must(fs.ReadDir(archive, "node")) {
		c := nodeCase{name: folder.Name(), model: kit.Must(fs.ReadFile(archive, "node/"+folder.Name()+"/model.onnx"))}
		read := func(kind string) (files [][]byte) {
			for _, name := range kit.Must(fs.Glob(archive, "node/"+c.name+"/*/"+kind+"_*.pb")) {
				files = append(files, kit.Must(fs.ReadFile(archive, name)))
			}
			return files
		}
		c.inputs, c.outputs = read("input"), read("output")
		cases = append(cases, c)
	}
	return cases
}

func decoded(data []byte) *tensor.Tensor {
	var message pb.Tensor
	if err := proto.Unmarshal(data, &message); err != nil {
		panic(err)
	}
	return kit.Must(file.Decode(&message))
}

// run returns the outputs, or why the case is refused.
func (c nodeCase) run(t *testing.T, d customdevice.Device, place func(*ops.Scope, *tensor.Tensor) ops.Handle, options ...onnx.Option) ([]*tensor.Tensor, error) {
	m, err := onnx.Parse(t.Context(), d, c.model, options...)
	if err != nil {
		return nil, err
	}
	defer kit.Destroy(t, m.Variables()...)
	var inputs []*tensor.Tensor
	for _, data := range c.inputs {
		inputs = append(inputs, decoded(data))
	}
	return call(t, d, m, place, inputs...)
}

func TestTheCasesOfONNXPassOrAreRefused(t *testing.T) {
	const least = 1020
	one, three := kit.CPU(t, 0), kit.Parallel(t, 3)
	passed := 0
	cases := nodeCases(t)
	for _, c := range cases {
		got, err := c.run(t, one, mirrored)
		if err != nil {
			if !errors.Is(err, tensor.Unimplemented) && !errors.Is(err, step.ErrNoSeed) {
				t.Errorf("%s fails: %v", c.name, err)
			}
			t.Logf("%s: %v", c.name, err)
			continue
		}
		var want []*tensor.Tensor
		for _, data := range c.outputs {
			want = append(want, decoded(data))
		}
		if err := agree(got, want, 1e-3, 1e-7); err != nil { // ONNX's own tolerances
			t.Errorf("%s: %v", c.name, err)
			continue
		}
		passed++
		eager, err := c.run(t, one, mirrored, onnx.WithoutTracing())
		if err != nil || !slices.EqualFunc(eager, got, (*tensor.Tensor).Equal) {
			t.Errorf("%s has other bits eagerly: %v", c.name, err)
		}
		// Sharding every input, weights and shapes too, meets uneven and empty shards and every way of mixing examples.
		whole, err := c.run(t, three, sharded)
		if err = cmp.Or(err, agree(whole, want, 1e-3, 1e-7)); err != nil {
			t.Errorf("%s on shards: %v", c.name, err)
		}
	}
	t.Logf("%d of %d cases pass", passed, len(cases))
	if passed < least {
		t.Errorf("%d cases pass, want at least %d", passed, least)
	}
}
