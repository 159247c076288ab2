package tensorboard

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/train/tensorboard/internal/pb"
)

// A run is TensorBoard's word for a folder of event files. It reads them in the order of their names, as one history.
type run struct {
	folder string
	kept   int         // the last step that stays of the earlier files
	file   *recordFile // nil while there is nothing to say, so that TensorBoard lists no empty run
	values []*pb.Value // reused
}

// A point is a curve's value at some step.
type point struct {
	tag   string
	value float64
}

// start takes back the steps after kept. It leaves the earlier files alone, since the last may end in half a record.
func (r *run) start(folder string, kept int) error {
	r.folder, r.kept = folder, kept
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return err
	}
	earlier, err := eventFiles(folder)
	if err != nil {
		return err
	}
	if len(earlier) == 0 {
		return atomicfile.Check(filepath.Join(folder, "probe"))
	}
	return r.open()
}

// open begins a file with what makes each of TensorBoard's readers drop the steps after kept.
//
// Those in Python drop all steps from that of a START on, but one of them passes over the first START of a run. The one in Rust
// knows no START. It drops the steps of a curve from that of each new value on, and shows no value that is not a number. So each
// curve that goes too far gets such a value, of an obsolete kind that the others ignore.
func (r *run) open() error {
	earlier, err := eventFiles(r.folder)
	if err != nil {
		return err
	}
	tags, err := tagsAfter(r.kept, r.folder, earlier)
	if err != nil {
		return err
	}
	r.file, err = createRecordFile(filepath.Join(r.folder, nameAfter(earlier, time.Now())))
	if err != nil {
		return err
	}
	next := new(int64(r.kept) + 1)
	start := &pb.Event{Step: next, SessionLog: &pb.SessionLog{Status: pb.SessionLog_START.Enum()}}
	events := []*pb.Event{{FileVersion: new("brain.Event:2")}, start, start}
	for _, tag := range tags {
		cut := &pb.Value{Tag: &tag, ObsoleteHistogram: []byte{}}
		events = append(events, &pb.Event{Step: next, Summary: &pb.Summary{Values: []*pb.Value{cut}}})
	}
	for _, event := range events {
		if err := r.add(event); err != nil {
			return err
		}
	}
	return r.file.flush()
}

func (r *run) write(step int, points []point) error {
	if r.file == nil {
		if err := r.open(); err != nil {
			return err
		}
	}
	for i, p := range points {
		if i == len(r.values) {
			r.values = append(r.values, &pb.Value{Tag: new(string), SimpleValue: new(float32)})
		}
		*r.values[i].Tag, *r.values[i].SimpleValue = p.tag, float32(p.value)
	}
	return r.add(&pb.Event{Step: new(int64(step)), Summary: &pb.Summary{Values: r.values[:len(points)]}})
}

func (r *run) add(event *pb.Event) error {
	event.WallTime = new(float64(time.Now().UnixMicro()) / 1e6)
	data, err := proto.Marshal(event)
	if err != nil {
		return err
	}
	return r.file.write(data)
}

func (r *run) sync() error {
	if r.file == nil {
		return nil
	}
	return r.file.sync()
}

func (r *run) close() error {
	if r.file == nil {
		return nil
	}
	err := errors.Join(r.file.sync(), r.file.close())
	r.file = nil
	return err
}
