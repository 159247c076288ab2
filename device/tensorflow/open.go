// Package tensorflow offers the devices of an installed libtensorflow, through its eager C API. It loads the library at
// run time, and needs no cgo.
//
// Tensors stay on the device between ops, and TensorFlow's status codes carry over. Collectives, random values, ops
// that have no kernel for the device, and the few cases that TensorFlow computes otherwise run on the host. An op that
// has begun cannot be cancelled.
//
// It has been tested with TensorFlow 2.19 on Linux, on CPUs and on a pluggable device that stands in for a GPU, but
// on no real GPU.
package tensorflow

import (
	"cmp"
	"encoding/binary"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
)

type config struct {
	library    string
	cpus       int
	proto      []byte
	pluggables []string
}

// An Option configures [Open].
type Option func(*config)

// WithLibrary names libtensorflow. The default is that in LOCKSTEP_TENSORFLOW, or else the one that the loader finds.
func WithLibrary(path string) Option { return func(c *config) { c.library = path } }

// WithCPUs sets the number of logical CPU devices, up to 1,024. The default is 1.
func WithCPUs(count int) Option { return func(c *config) { c.cpus = count } }

// WithConfig merges a serialized ConfigProto of TensorFlow's into ours, which sets only the number of CPUs, and lets a
// GPU's memory grow as it is needed.
func WithConfig(proto []byte) Option {
	return func(c *config) { c.proto = append(c.proto, proto...) }
}

// WithPluggableDevices loads a library of TensorFlow's pluggable devices, unless that has been done. They stay for the
// life of the process, so every later [Open] returns them too.
func WithPluggableDevices(path string) Option {
	return func(c *config) { c.pluggables = append(c.pluggables, path) }
}

const maxCPUs = 1024

// Open returns all the devices of a new eager context. TensorFlow's GPU:0 is named TF_GPU:0, and so on. Close each: the
// context ends with the last. Without the library, the error is NotFound.
//
// For the whole process, Open turns off TF32 and oneDNN's kernels, and demands deterministic ones. To choose otherwise,
// set NVIDIA_TF32_OVERRIDE, TF_ENABLE_ONEDNN_OPTS or TF_DETERMINISTIC_OPS.
func Open(options ...Option) ([]customdevice.Device, error) {
	c := config{cpus: 1}
	option.Apply(&c, options)
	if c.cpus < 1 || c.cpus > maxCPUs {
		return nil, invalid.Argument("TensorFlow cannot have %d CPU devices; choose from 1 to %d", c.cpus, maxCPUs)
	}
	lib, err := load(c.library)
	if err != nil {
		return nil, err
	}
	defer dynlib.KeepSignals()()
	s := lib.newStatus()
	defer s.close()
	for _, path := range c.pluggables {
		if err := lib.pluggables.load(s, path); err != nil {
			return nil, err
		}
	}
	r := &eagerContext{library: lib, object: newContext(s, c.serialized())}
	if s.err != nil {
		return nil, s.err
	}
	return r.devices(s)
}

// serialized returns a ConfigProto with device_count (1) and gpu_options (6) with allow_growth (4).
func (c *config) serialized() []byte {
	count := binary.AppendUvarint([]byte("\x0a\x03CPU\x10"), uint64(c.cpus))
	return slices.Concat([]byte{0x0a, byte(len(count))}, count, []byte{0x32, 2, 0x20, 1}, c.proto)
}

func newContext(s *status, proto []byte) uintptr {
	options := dynlib.Call(s.newContextOptions)
	defer dynlib.Call(s.deleteContextOptions, options)
	if dynlib.Call(s.setConfig, options, uintptr(unsafe.Pointer(&proto[0])), uintptr(len(proto)), s.object); s.failed() {
		return 0
	}
	object := dynlib.Call(s.newContext, options, s.object)
	s.failed()
	return object
}

// An eagerContext is shared by its devices.
type eagerContext struct {
	*library
	object uintptr
	users  atomic.Int32
}

func (c *eagerContext) release() {
	if c.users.Add(-1) == 0 {
		dynlib.Call(c.deleteContext, c.object)
	}
}

func (c *eagerContext) devices(s *status) (devices []customdevice.Device, _ error) {
	c.users.Add(1)
	defer c.release()
	list := dynlib.Call(c.listDevices, c.object, s.object)
	if s.failed() {
		return nil, s.err
	}
	defer dynlib.Call(c.deleteDeviceList, list)
	for i := range uintptr(int32(dynlib.Call(c.deviceListCount, list))) {
		full := dynlib.String(dynlib.Call(c.deviceListName, list, i, s.object))
		name, err := customdevice.ParseName(full)
		if s.failed() || err != nil {
			return nil, cmp.Or(s.err, err)
		}
		devices = append(devices, &device{
			context: c, name: customdevice.LocalName("TF_"+name.Type, name.Index), placement: dynlib.CString(full), table: foreign.NewTable(c.freeHandle),
		})
	}
	c.users.Add(int32(len(devices)))
	return devices, nil
}
