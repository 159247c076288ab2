package file

import (
	"io"
	"path/filepath"
	"strconv"

	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/onnx/internal/pb"
)

// Write replaces the file at path with the model. If that has more than limit bytes, its tensors are moved to path.data.
func Write(path string, model *pb.Model, limit int) error {
	if proto.Size(model) > limit {
		err := atomicfile.Write(path+".data", func(w io.Writer) error { return moveOut(w, filepath.Base(path)+".data", model) })
		if err != nil {
			return err
		}
	}
	data, err := proto.MarshalOptions{Deterministic: true}.Marshal(model)
	if err != nil {
		return err
	}
	return atomicfile.Write(path, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

func moveOut(w io.Writer, location string, model *pb.Model) error {
	const (
		least     = 1024 // smaller tensors stay, since tools need those that hold shapes
		alignment = 4096 // lets a reader map each tensor into memory
	)
	offset := 0
	for _, t := range tensorsOf(model) {
		if len(t.RawData) < least {
			continue
		}
		gap := -len(t.RawData) & (alignment - 1)
		for _, part := range [][]byte{t.RawData, make([]byte, gap)} {
			if _, err := w.Write(part); err != nil {
				return err
			}
		}
		t.ExternalData = []*pb.Entry{
			{Key: new("location"), Value: &location},
			{Key: new("offset"), Value: new(strconv.Itoa(offset))},
			{Key: new("length"), Value: new(strconv.Itoa(len(t.RawData)))},
		}
		offset += len(t.RawData) + gap
		t.DataLocation, t.RawData = new(int32(external)), nil
	}
	return nil
}
