package tensorboard

import (
	"errors"
	"math"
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

// open begins a file that takes back the steps after kept.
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
	for _, event := range preamble(r.kept, tags) {
		if err := r.add(event); err != nil {
			return err
		}
	}
	return r.file.flush()
}

// preamble makes each of TensorBoard's readers drop the steps after kept, of which the tags have some.
//
// The reader in Rust drops a curve's steps from that of each new value on, and hides a value that is not a number. So each curve gets
// one of an obsolete kind, which the other readers ignore. A NaN comes before it, since a tag's first value decides its type, and the
// earlier files may be deleted one day. The readers in Python drop all steps from that of a START on, and so the NaNs too. One of
// them passes over the first START of a run.
func preamble(kept int, tags []string) []*pb.Event {
	next := new(int64(kept) + 1)
	events := []*pb.Event{{FileVersion: new("brain.Event:2")}}
	for _, tag := range tags {
		values := []*pb.Value{{Tag: &tag, SimpleValue: new(float32(math.NaN()))}, {Tag: &tag, ObsoleteHistogram: []byte{}}}
		events = append(events, &pb.Event{Step: next, Summary: &pb.Summary{Values: values}})
	}
	start := &pb.Event{Step: next, SessionLog: &pb.SessionLog{Status: pb.SessionLog_START.Enum()}}
	return append(events, start, start)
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
