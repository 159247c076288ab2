// Package plugin loads devices from shared libraries, which may be written in any language. It needs no cgo.
//
// The interface is lockstep_plugin.h in this package's folder, and sample/sample.c is a whole plug-in. One that only
// copies in and out can already train, and sample/queued.c adds queues and graphs. A plug-in runs inside the process, so
// load only those that you trust.
package plugin

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

const maxDevices = 1 << 16

var (
	loading sync.Mutex
	loaded  = map[uintptr]*functions{} // by the loader's handle
)

// Open returns the devices of the plug-in in a file. Close each. A plug-in is initialized only once, however often it is
// opened. A missing file is NotFound, and one that is no plug-in of this version FailedPrecondition.
func Open(path string) (devices []customdevice.Device, err error) {
	f, err := load(path)
	for index := 0; err == nil && index < int(f.deviceCount); index++ {
		var d customdevice.Device
		if f.flags&oneThread != 0 {
			d, err = customdevice.OnOneThread(func() (customdevice.Device, error) { return f.openDevice(index) })
		} else {
			d, err = f.openDevice(index)
		}
		if err == nil {
			devices = append(devices, d)
		}
	}
	if err == nil {
		return devices, nil
	}
	for _, d := range devices {
		err = errors.Join(err, d.Close())
	}
	return nil, fmt.Errorf("plug-in %q: %w", path, err)
}

func load(path string) (*functions, error) {
	path, err := filepath.Abs(path) // or the loader would search for it
	if _, statErr := os.Stat(path); err != nil || errors.Is(statErr, fs.ErrNotExist) {
		return nil, tensor.Errorf(tensor.NotFound, "%w; check the path", cmp.Or(err, fs.ErrNotExist))
	}
	loading.Lock()
	defer loading.Unlock()
	so, err := dynlib.Open(false, path)
	if err != nil {
		return nil, unfit("it cannot be loaded (%s); build it as a shared library for this machine", err.Error())
	}
	if f := loaded[so.Handle]; f != nil {
		return f, nil
	}
	f, err := initialize(so)
	if err != nil {
		return nil, errors.Join(err, so.Unload())
	}
	loaded[so.Handle] = f
	return f, nil
}

func initialize(so *dynlib.Library) (*functions, error) {
	if !so.Has(entryPoint) {
		return nil, unfit("it has no function %s; export that, as lockstep_plugin.h declares it", entryPoint)
	}
	defer dynlib.KeepSignals()()
	s := &status{}
	address := dynlib.Call(so.Address(entryPoint), abiVersion, uintptr(unsafe.Pointer(s)))
	if address == 0 || s.code != 0 {
		return nil, cmp.Or(s.err(), unfit("%s returned NULL, and gave no reason", entryPoint))
	}
	if version := *(*uint32)(dynlib.Pointer(address)); version != abiVersion {
		return nil, unfit("it has version %d of the interface, and lockstep has %d; build it against this lockstep_plugin.h", version, abiVersion)
	}
	f, size := &functions{}, *(*uint32)(dynlib.Pointer(address + 4))
	copy(unsafe.Slice((*byte)(unsafe.Pointer(f)), unsafe.Sizeof(*f)), unsafe.Slice((*byte)(dynlib.Pointer(address)), size&^7))
	if slices.Contains([]uintptr{f.open, f.close, f.upload, f.download, f.freeBuffer}, 0) {
		return nil, unfit("its lockstep_plugin lacks one of the functions from open to free_buffer; set them all, and its size")
	}
	if !allOrNone(f.compile, f.run, f.freeProgram) {
		return nil, unfit("its lockstep_plugin has only some of compile, run and free_program; set all three, or none")
	}
	if !allOrNone(f.openQueue, f.wait, f.closeQueue) {
		return nil, unfit("its lockstep_plugin has only some of open_queue, wait and close_queue; set all three, or none")
	}
	if name, err := customdevice.ParseName(f.name(0).Short()); err != nil || name != f.name(0) || f.deviceCount < 0 || f.deviceCount > maxDevices {
		return nil, unfit("it offers %d devices of type %q; give it from 0 to %d, and a type such as NPU", f.deviceCount, dynlib.String(f.deviceType), maxDevices)
	}
	return f, nil
}

func allOrNone(functions ...uintptr) bool {
	return slices.Min(functions) != 0 || slices.Max(functions) == 0
}

func (f *functions) name(index int) customdevice.Name {
	return customdevice.LocalName(dynlib.String(f.deviceType), index)
}

func unfit(format string, args ...any) error {
	return tensor.Errorf(tensor.FailedPrecondition, format, args...)
}
