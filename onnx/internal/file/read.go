// Package file reads and writes ONNX files, and the tensors in them. It trusts nothing that a file says.
package file

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/tensor"
)

// The limits on a file.
const (
	MaxBytes    = 1<<31 - 1        // Protobuf's own; larger models keep their tensors in other files
	MaxNesting  = 32               // of graphs in graphs, and of functions in functions
	maxEntries  = 1 << 23          // messages and names, each of which takes far more memory than it does in the file
	maxMessages = 3*MaxNesting + 8 // in one another: a graph lies in an attribute of a node
)

// Open returns the model at path, with its external data inside it. If it may defer, the large weights stay where they are.
func Open(path string, mayDefer bool) (*Source, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, tensor.Errorf(tensor.NotFound, "there is no such file; check the path")
	case err != nil:
		return nil, tensorfile.Unreadable(err)
	case !info.Mode().IsRegular():
		return nil, invalid.Argument("it is no regular file; name the .onnx file itself")
	case info.Size() > MaxBytes:
		return nil, tensor.Errorf(tensor.ResourceExhausted, "it has %d bytes, and an ONNX file at most 2 GiB; export the model with external data", info.Size())
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, tensorfile.Unreadable(err)
	}
	s := &Source{Deferred: map[*pb.Tensor]*Deferred{}, file: file}
	err = s.read(file, info.Size(), mayDefer)
	if err == nil {
		err = s.readExternal(filepath.Dir(path), mayDefer)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Source) read(file *os.File, size int64, mayDefer bool) (err error) {
	data, skipped := skim(file, size)
	if data == nil {
		data = make([]byte, size)
		if _, err := io.ReadFull(file, data); err != nil {
			return tensorfile.Unreadable(err)
		}
	}
	s.Model, err = decodeModel(data)
	for i := 0; err == nil && i < len(s.Graph.Initializers); i++ {
		t := s.Graph.Initializers[i]
		if at, ok := skipped[i]; ok && t.GetDataLocation() != external {
			err = s.attach(t, readerOf(file, at.offset), at.size, mayDefer && canWait(t, at.size))
		}
	}
	return err
}

// Parse is Open for the bytes of a file, which can have no external data.
func Parse(data []byte) (*Source, error) {
	model, err := decodeModel(data)
	if err != nil {
		return nil, err
	}
	s := &Source{Model: model}
	return s, s.readExternal("", false)
}

func decodeModel(data []byte) (*pb.Model, error) {
	if err := checkKind(data); err != nil {
		return nil, err
	}
	model, entries := &pb.Model{}, 0
	if err := measure(data, model.ProtoReflect().Descriptor(), 0, &entries); err != nil {
		return nil, err
	}
	if err := proto.Unmarshal(data, model); err != nil {
		return nil, errDamaged
	}
	if model.Graph == nil || len(model.Opsets) == 0 {
		return nil, errDamaged // as when it is cut between two fields
	}
	return model, nil
}

var errDamaged = tensor.Errorf(tensor.DataLoss, "it is cut short, damaged, or no ONNX model; download or export it again")

// checkKind recognizes what people commonly have in place of a model.
func checkKind(data []byte) error {
	switch {
	case bytes.HasPrefix(data, []byte("PK\x03\x04")):
		return invalid.Argument("it is a zip archive, such as torch.save writes, and no ONNX model; export one with torch.onnx.export")
	case bytes.HasPrefix(data, []byte("\x1f\x8b")):
		return invalid.Argument("it is compressed; unpack it with gunzip")
	}
	return tensorfile.CheckNoPointer(data)
}

// measure checks an encoded message against the limits, before decoding it takes any memory.
func measure(data []byte, message protoreflect.MessageDescriptor, depth int, entries *int) error {
	if depth > maxMessages {
		return ErrNesting
	}
	for len(data) > 0 {
		number, kind, length := protowire.ConsumeField(data)
		if length < 0 {
			return errDamaged
		}
		encoded := data[:length]
		data = data[length:]
		field := message.Fields().ByNumber(number)
		if field == nil || kind != protowire.BytesType {
			continue
		}
		*entries++
		if *entries > maxEntries {
			return tensor.Errorf(tensor.ResourceExhausted, "it has more than %d nodes, names and attributes; simplify the model", maxEntries)
		}
		if field.Message() == nil {
			continue
		}
		_, _, tagLength := protowire.ConsumeTag(encoded)
		inner, _ := protowire.ConsumeBytes(encoded[tagLength:])
		if err := measure(inner, field.Message(), depth+1, entries); err != nil {
			return err
		}
	}
	return nil
}

// ErrNesting is the error for a model past MaxNesting.
var ErrNesting = tensor.Errorf(tensor.ResourceExhausted, "its graphs or functions nest more than %d deep, or a function calls itself; flatten the model", MaxNesting)

// Nodes calls visit for each node of a model, also those of branches and functions.
func Nodes(model *pb.Model, visit func(*pb.Node)) {
	var walk func([]*pb.Node)
	walk = func(nodes []*pb.Node) {
		for _, node := range nodes {
			visit(node)
			for _, attribute := range node.Attributes {
				walk(attribute.GetG().GetNodes())
			}
		}
	}
	walk(model.GetGraph().GetNodes())
	for _, function := range model.Functions {
		walk(function.Nodes)
	}
}

// tensorsOf returns all that a model holds, from the main graph's initializers on.
func tensorsOf(model *pb.Model) []*pb.Tensor {
	tensors := slices.Clone(model.GetGraph().GetInitializers())
	add := func(attributes []*pb.Attribute) {
		for _, attribute := range attributes {
			tensors = append(tensors, attribute.GetG().GetInitializers()...)
			if attribute.T != nil {
				tensors = append(tensors, attribute.T)
			}
		}
	}
	Nodes(model, func(node *pb.Node) { add(node.Attributes) })
	for _, function := range model.Functions {
		add(function.Defaults)
	}
	return tensors
}
