package tensorboard_test

import (
	"encoding/binary"
	"hash/crc32"
	"io/fs"
	"maps"
	"math"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

// This file reads event files as TensorBoard does, and shares no code with their writer.

type point struct {
	Step  int
	Value float64
}

// curves go by their run and tag, as in "train/loss".
type curves map[string][]point

func (c curves) dropFrom(step int, name string) {
	c[name] = slices.DeleteFunc(c[name], func(p point) bool { return p.Step >= step })
	if len(c[name]) == 0 {
		delete(c, name)
	}
}

// withoutSpeed leaves what a job repeats exactly.
func (c curves) withoutSpeed() curves {
	maps.DeleteFunc(c, func(name string, _ []point) bool { return strings.HasSuffix(name, "train/examples_per_second") })
	return c
}

// records leaves out a last one that is cut off.
func records(t testing.TB, data []byte) (all [][]byte) {
	checked := func(size int) []byte {
		sum := crc32.Checksum(data[:size], crc32.MakeTable(crc32.Castagnoli))
		kit.Equal(t, binary.LittleEndian.Uint32(data[size:]), (sum>>15|sum<<17)+0xa282ead8)
		part := data[:size]
		data = data[size+4:]
		return part
	}
	for len(data) >= 12 {
		size := int(binary.LittleEndian.Uint64(checked(8)))
		if len(data) < size+4 {
			break
		}
		all = append(all, checked(size))
	}
	return all
}

// fields returns the encoded values of a message's field, without their lengths.
func fields(message []byte, wanted protowire.Number) (values [][]byte) {
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		value := message[protowire.SizeTag(number):size]
		if kind == protowire.BytesType {
			value, _ = protowire.ConsumeBytes(value)
		}
		if number == wanted {
			values = append(values, value)
		}
		message = message[size:]
	}
	return values
}

func integer(message []byte, number protowire.Number) int {
	value, _ := protowire.ConsumeVarint(fields(message, number)[0])
	return int(value)
}

type rule int

const (
	everyStart  rule = iota // event_accumulator
	laterStarts             // plugin_event_accumulator
	newValues               // the data server
)

// read returns the curves under a folder, on which all rules must agree.
func read(t testing.TB, folder string) curves {
	t.Helper()
	found := readBy(t, folder, everyStart)
	kit.Equal(t, readBy(t, folder, laterStarts), found)
	kit.Equal(t, readBy(t, folder, newValues), found)
	return found
}

func readBy(t testing.TB, folder string, r rule) curves {
	found, starts := curves{}, map[string]int{}
	files := os.DirFS(folder)
	for _, name := range kit.Must(fs.Glob(files, "*/*tfevents*")) {
		run := path.Dir(name) + "/"
		for i, event := range records(t, kit.Must(fs.ReadFile(files, name))) {
			if i == 0 {
				kit.Equal(t, string(fields(event, 3)[0]), "brain.Event:2")
			}
			for _, log := range fields(event, 7) {
				kit.Equal(t, integer(log, 1), 1)
				starts[run]++
				for curve := range found {
					if strings.HasPrefix(curve, run) && (r == everyStart || r == laterStarts && starts[run] > 1) {
						found.dropFrom(integer(event, 2), curve)
					}
				}
			}
			for _, summary := range fields(event, 5) {
				found.add(run, integer(event, 2), summary, r)
			}
		}
	}
	return found
}

func (c curves) add(run string, step int, summary []byte, r rule) {
	for _, value := range fields(summary, 1) {
		curve := run + string(fields(value, 1)[0])
		if r == newValues {
			c.dropFrom(step, curve)
		}
		for _, number := range fields(value, 2) {
			c[curve] = append(c[curve], point{step, float64(math.Float32frombits(binary.LittleEndian.Uint32(number)))})
		}
	}
}
