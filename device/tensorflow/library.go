package tensorflow

import (
	"cmp"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

// A library holds the functions of c_api.h and eager/c_api.h.
type library struct {
	createStatus, deleteStatus, getCode, message                                  uintptr
	newContextOptions, deleteContextOptions, setConfig, newContext, deleteContext uintptr
	listDevices, deleteDeviceList, deviceListCount, deviceListName, loadPluggable uintptr
	allocateTensor, deleteTensor, tensorData, tensorByteSize                      uintptr
	newHandle, deleteHandle, copyToDevice, resolve                                uintptr
	newOp, deleteOp, setDevice, addInput, addInputList, execute                   uintptr
	setString, setBool, setType, setIntList                                       uintptr

	path       string
	handles    atomic.Int64 // that are alive
	pluggables pluggables
}

var libraries sync.Map // by the loader's handle

func load(path string) (*library, error) {
	paths := []string{cmp.Or(path, os.Getenv("LOCKSTEP_TENSORFLOW"))}
	if paths[0] == "" {
		paths = []string{"libtensorflow.so.2", "libtensorflow.2.dylib"}
	}
	setDefaults()
	so, err := dynlib.Open(false, paths...) // its copy of LLVM would take the place of an OpenCL driver's
	if err != nil {
		return nil, fmt.Errorf("TensorFlow's C library cannot be loaded (%w); install it, as conda-forge's libtensorflow, and set LOCKSTEP_TENSORFLOW to the path of libtensorflow.so", err)
	}
	l := &library{path: so.Path}
	for name, function := range map[string]*uintptr{
		"TF_NewStatus": &l.createStatus, "TF_DeleteStatus": &l.deleteStatus, "TF_GetCode": &l.getCode, "TF_Message": &l.message,
		"TFE_NewContextOptions": &l.newContextOptions, "TFE_DeleteContextOptions": &l.deleteContextOptions,
		"TFE_ContextOptionsSetConfig": &l.setConfig, "TFE_NewContext": &l.newContext, "TFE_DeleteContext": &l.deleteContext,
		"TFE_ContextListDevices": &l.listDevices, "TF_DeleteDeviceList": &l.deleteDeviceList, "TF_DeviceListCount": &l.deviceListCount,
		"TF_DeviceListName": &l.deviceListName, "TF_LoadPluggableDeviceLibrary": &l.loadPluggable,
		"TF_AllocateTensor": &l.allocateTensor, "TF_DeleteTensor": &l.deleteTensor, "TF_TensorData": &l.tensorData, "TF_TensorByteSize": &l.tensorByteSize,
		"TFE_NewTensorHandle": &l.newHandle, "TFE_DeleteTensorHandle": &l.deleteHandle,
		"TFE_TensorHandleCopyToDevice": &l.copyToDevice, "TFE_TensorHandleResolve": &l.resolve,
		"TFE_NewOp": &l.newOp, "TFE_DeleteOp": &l.deleteOp, "TFE_OpSetDevice": &l.setDevice, "TFE_OpAddInput": &l.addInput,
		"TFE_OpAddInputList": &l.addInputList, "TFE_Execute": &l.execute, "TFE_OpSetAttrString": &l.setString,
		"TFE_OpSetAttrBool": &l.setBool, "TFE_OpSetAttrType": &l.setType, "TFE_OpSetAttrIntList": &l.setIntList,
	} {
		*function = so.Address(name)
	}
	if err := so.Err(); err != nil {
		return nil, fmt.Errorf("%w; set LOCKSTEP_TENSORFLOW to the C library of TensorFlow 2", err)
	}
	turnOffTF32(so)
	known, _ := libraries.LoadOrStore(so.Handle, l)
	return known.(*library), nil
}

func (l *library) freeHandle(handle uintptr) {
	l.handles.Add(-1)
	dynlib.Call(l.deleteHandle, handle)
}

// dataTypes are those of tf_datatype.h.
var dataTypes = [...]uintptr{
	tensor.Bool: 10, tensor.Int8: 6, tensor.Int16: 5, tensor.Int32: 3, tensor.Int64: 9, tensor.Uint8: 4, tensor.Uint16: 17, tensor.Uint32: 22,
	tensor.Uint64: 23, tensor.Float16: 19, tensor.BFloat16: 14, tensor.Float32: 1, tensor.Float64: 2,
}

// A status keeps the first failure of some calls. TensorFlow's codes are gRPC's, as ours are.
type status struct {
	*library
	object uintptr
	err    error
}

func (l *library) newStatus() *status {
	return &status{library: l, object: dynlib.Call(l.createStatus)}
}

func (s *status) close() { dynlib.Call(s.deleteStatus, s.object) }

// failed must follow each call that takes the status, since the next overwrites it.
func (s *status) failed() bool {
	if code := tensor.Code(dynlib.Call(s.getCode, s.object)); code != 0 && s.err == nil {
		s.err = tensor.Errorf(code, "TensorFlow: %s", dynlib.String(dynlib.Call(s.message, s.object)))
	}
	return s.err != nil
}
