package mpi

import (
	"cmp"
	"fmt"
	"os"
	"unsafe"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

// A library is an MPI's functions, and its values for the handles and constants that differ between MPIs.
type library struct {
	initThread, initialized, finalize, commRank, commSize, setErrhandler, errorString uintptr
	isend, irecv, iprobe, test, cancel, iallreduce                                    uintptr

	world, bytes, errorsReturn, inPlace, anySource uintptr
	types                                          map[tensor.DType]uintptr
	reductions                                     map[collective.Reduction]uintptr
	sourceAt, tagAt, bytesAt                       int // in a status, whose layout is part of the binary interface
	afterFinalize                                  func() error
}

const (
	threadSerialized = 2
	threadMultiple   = 3
	minusOne         = ^uintptr(0)
	anyTag           = minusOne
)

// A status has room for that of either MPI, and a request for either's handle.
type (
	status  [8]int32
	request uint64
)

func load(path string) (*library, error) {
	paths := []string{cmp.Or(path, os.Getenv("LOCKSTEP_MPI"))}
	if paths[0] == "" {
		paths = usualNames()
	}
	so, err := dynlib.Open(true, paths...) // Open MPI's plug-ins need its symbols
	if err != nil {
		return nil, fmt.Errorf("no MPI library can be loaded (%w); install Open MPI or MPICH, or set LOCKSTEP_MPI to the path of libmpi", err)
	}
	l := &library{afterFinalize: func() error { return nil }}
	for name, function := range map[string]*uintptr{
		"Init_thread": &l.initThread, "Initialized": &l.initialized, "Finalize": &l.finalize, "Comm_rank": &l.commRank, "Comm_size": &l.commSize,
		"Comm_set_errhandler": &l.setErrhandler, "Error_string": &l.errorString, "Isend": &l.isend, "Irecv": &l.irecv, "Iprobe": &l.iprobe,
		"Test": &l.test, "Cancel": &l.cancel, "Iallreduce": &l.iallreduce,
	} {
		*function = so.Address("MPI_" + name)
	}
	switch {
	case so.Has("ompi_mpi_comm_world"):
		l.asOpenMPI(so)
	case so.Has("MPIR_Dup_fn"): // which all of MPICH's binary interface have
		l.asMPICH()
		l.afterFinalize = so.Unload // it tells its launcher only at exit, and is otherwise taken to have crashed
	case so.Has("MPI_Abi_get_version"):
		return nil, tensor.Errorf(tensor.FailedPrecondition,
			"%q has the standard binary interface of MPI 5, which is not supported; set LOCKSTEP_MPI to that MPI's own libmpi", so.Path)
	default:
		return nil, tensor.Errorf(tensor.FailedPrecondition, "%q is neither Open MPI nor of MPICH's family; set LOCKSTEP_MPI to one that is", so.Path)
	}
	return l, so.Err()
}

// usualNames puts first the library of the launcher that started this process.
func usualNames() []string {
	openMPI, mpich := []string{"libmpi.so.40", "libmpi.40.dylib"}, []string{"libmpi.so.12", "libmpich.so.12", "libmpi.12.dylib"}
	if os.Getenv("PMI_RANK") != "" && os.Getenv("OMPI_COMM_WORLD_RANK") == "" {
		return append(mpich, openMPI...)
	}
	return append(openMPI, mpich...)
}

// asOpenMPI takes handles that are the addresses of its globals.
func (l *library) asOpenMPI(so *dynlib.Library) {
	global := func(name string) uintptr { return so.Address("ompi_mpi_" + name) }
	l.world, l.bytes, l.errorsReturn, l.inPlace, l.anySource = global("comm_world"), global("byte"), global("errors_return"), 1, minusOne
	l.types = map[tensor.DType]uintptr{
		tensor.Float32: global("float"), tensor.Float64: global("double"), tensor.Int32: global("int32_t"), tensor.Int64: global("int64_t"),
	}
	l.reductions = map[collective.Reduction]uintptr{collective.Sum: global("op_sum"), collective.Product: global("op_prod")}
	l.sourceAt, l.tagAt, l.bytesAt = 0, 1, 4
}

// asMPICH takes the integer handles of its mpi.h.
func (l *library) asMPICH() {
	l.world, l.bytes, l.errorsReturn, l.inPlace, l.anySource = 0x44000000, 0x4c00010d, 0x54000001, minusOne, minusOne-1
	l.types = map[tensor.DType]uintptr{tensor.Float32: 0x4c00040a, tensor.Float64: 0x4c00080b, tensor.Int32: 0x4c000439, tensor.Int64: 0x4c00083a}
	l.reductions = map[collective.Reduction]uintptr{collective.Sum: 0x58000003, collective.Product: 0x58000004}
	l.sourceAt, l.tagAt, l.bytesAt = 2, 3, 0
}

// call turns a function's code into an error.
//
//go:uintptrescapes
func (l *library) call(function uintptr, args ...uintptr) error {
	code := int32(dynlib.Call(function, args...))
	if code == 0 {
		return nil
	}
	text, length := make([]byte, 1024), new(int32)
	dynlib.Call(l.errorString, uintptr(code), uintptr(unsafe.Pointer(&text[0])), uintptr(unsafe.Pointer(length)))
	return tensor.Errorf(tensor.Unavailable, "MPI error %d: %s", code, text[:min(max(int(*length), 0), len(text))])
}
