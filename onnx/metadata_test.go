package onnx_test

import (
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// withMetadata encodes keys and values under the field numbers of onnx.proto, without the help of our messages.
func (m source) withMetadata(pairs ...[2]string) source {
	var encoded []byte
	for _, pair := range pairs {
		entry := protowire.AppendString(protowire.AppendTag(nil, 1, protowire.BytesType), pair[0])
		entry = protowire.AppendString(protowire.AppendTag(entry, 2, protowire.BytesType), pair[1])
		encoded = protowire.AppendBytes(protowire.AppendTag(encoded, 14, protowire.BytesType), entry)
	}
	m.ProtoReflect().SetUnknown(encoded)
	return m
}

func TestSaveKeepsTheFilesMetadataBesideWhatWasSet(t *testing.T) {
	for producer, lines := range map[string][]string{
		"":         {"flat = Flatten x"},
		"lockstep": {"shape : 2,-1", "flat = Reshape x shape"}, // which is written anew
	} {
		d, path := kit.CPU(t, 0), filepath.Join(t.TempDir(), "model.onnx")
		source := modelOf(20, "x float32 2,4,6 -> y", append(lines, "y = MatMul flat w", "w ~ 24,2")...).giving(2, 2).
			withMetadata([2]string{"author", "first"}, [2]string{"labels", "old"}, [2]string{"author", "Zoë"})
		had := map[string]string{"author": "Zoë", "labels": "old"}
		kit.Equal(t, source.load(t, d, onnx.WithoutTraining()).Metadata(), had)

		m := source.load(t, d)
		clear(m.Metadata()) // which is a copy
		kit.Equal(t, m.Metadata(), had)
		kit.OK(t, m.SetMetadata("labels", "猫\n犬"))
		kit.OK(t, m.SetMetadata("empty", ""))
		kit.Error(t, m.SetMetadata("author", "Zo\xeb"), tensor.InvalidArgument, `"author"`, "UTF-8")
		kit.Error(t, m.SetMetadata("\xff", ""), tensor.InvalidArgument, `"\xff"`, "UTF-8")
		kit.OK(t, m.Save(t.Context(), path))
		kit.Equal(t, producerOf(path), producer)
		kit.Equal(t, loaded(t, d, path).Metadata(), map[string]string{"author": "Zoë", "labels": "猫\n犬", "empty": ""})
	}
	kit.Error(t, new(onnx.Model).SetMetadata("key", "value"), tensor.InvalidArgument, "onnx.Load")
}

func TestMetadataCanBeSetFromSeveralGoroutines(t *testing.T) {
	m := modelOf(20, "x float32 2 -> y", "y = Neg x").load(t, kit.CPU(t, 0))
	var group sync.WaitGroup
	for i := range 8 {
		group.Go(func() {
			key := strconv.Itoa(i)
			if err := m.SetMetadata(key, key); err != nil || m.Metadata()[key] != key {
				t.Errorf("entry %s is lost: %v", key, err)
			}
		})
	}
	group.Wait()
	kit.Equal(t, len(m.Metadata()), 8)
}

func TestExportWritesTheSameMetadataEachTime(t *testing.T) {
	path := filepath.Join(t.TempDir(), "model.onnx")
	program := onnx.Program{
		Forward:  func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{ops.Neg(s, in[0])} },
		Inputs:   []onnx.Value{{Name: "x", DType: tensor.Float32, Shape: tensor.Shape{-1, 2}}},
		Outputs:  []string{"y"},
		Metadata: map[string]string{},
	}
	for i := range 20 {
		program.Metadata[strconv.Itoa(i)] = "é"
	}
	kit.OK(t, onnx.Export(t.Context(), path, program))
	kit.Equal(t, loaded(t, kit.CPU(t, 0), path).Metadata(), program.Metadata)
	first := kit.Must(os.ReadFile(path))
	kit.OK(t, onnx.Export(t.Context(), path, program))
	kit.Equal(t, kit.Must(os.ReadFile(path)), first)

	program.Metadata["7"] = "\xe9"
	kit.Error(t, onnx.Export(t.Context(), path, program), tensor.InvalidArgument, `"7"`, "UTF-8")
	kit.Equal(t, kit.Must(os.ReadFile(path)), first)
}
