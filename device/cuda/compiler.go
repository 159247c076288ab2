package cuda

import (
	"bytes"
	"fmt"
	"regexp"
	"runtime"
	"strings"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

// A compiler is NVRTC, aimed at one GPU.
type compiler struct {
	nvrtc        *nvrtc
	build        string // NVRTC's whole version
	architecture int
	ptx          bool // whether the driver finishes the job, since NVRTC does not know the GPU
}

func newCompiler(cu *libcuda, h hardware) (*compiler, error) {
	n, err := loadNVRTC(h.release)
	if err != nil {
		return nil, err
	}
	known, err := n.architectures()
	if err != nil {
		return nil, err
	}
	c := &compiler{nvrtc: n}
	for _, architecture := range known {
		if int(architecture) <= h.architecture {
			c.architecture = max(c.architecture, int(architecture))
		}
	}
	c.ptx = c.architecture != h.architecture
	if c.architecture == 0 {
		return nil, tensor.Errorf(tensor.FailedPrecondition, "NVRTC %d.%d is too new for %s, of compute capability %d.%d; %s",
			n.major, n.minor, h.properties.Model, h.architecture/10, h.architecture%10, installNVRTC(h.release))
	}
	if int(n.major) > cu.release {
		return nil, tensor.Errorf(tensor.FailedPrecondition, "NVRTC %d.%d is too new for NVIDIA's driver; update the driver, or %s",
			n.major, n.minor, installNVRTC(h.release))
	}
	c.build, err = c.probe()
	return c, err
}

// probe returns NVRTC's version with its patch number, which only its output tells. It fails if NVRTC is incomplete.
func (c compiler) probe() (string, error) {
	c.ptx = true
	ptx, err := c.compile("")
	if err != nil {
		return "", err
	}
	if build := regexp.MustCompile(`\d+\.\d+\.\d+`).Find(ptx); build != nil {
		return string(build), nil
	}
	return fmt.Sprintf("%d.%d", c.nvrtc.major, c.nvrtc.minor), nil
}

func (c compiler) toolchain() string {
	return "NVRTC " + c.build + " " + strings.Join(c.options(), " ")
}

func (c compiler) options() []string {
	target := "sm"
	if c.ptx {
		target = "compute"
	}
	return []string{
		fmt.Sprintf("--gpu-architecture=%s_%d", target, c.architecture),
		"--std=c++17",
		"--fmad=false",
		"--prec-div=true",
		"--prec-sqrt=true",
		"--ftz=false",
	}
}

// compile returns a cubin, or PTX with its final zero.
func (c compiler) compile(source string) ([]byte, error) {
	defer dynlib.KeepSignals()()
	n := c.nvrtc
	var program uintptr
	err := n.CreateProgram.call(uintptr(unsafe.Pointer(&program)), uintptr(unsafe.Pointer(dynlib.CString(source))),
		uintptr(unsafe.Pointer(dynlib.CString("kernel.cu"))), 0, 0, 0)
	if err != nil {
		return nil, err
	}
	defer func() { n.DestroyProgram.result(uintptr(unsafe.Pointer(&program))) }()

	var pinner runtime.Pinner
	defer pinner.Unpin()
	var options []*byte
	for _, option := range c.options() {
		text := dynlib.CString(option)
		pinner.Pin(text)
		options = append(options, text)
	}
	if err := n.CompileProgram.call(program, uintptr(len(options)), uintptr(unsafe.Pointer(&options[0]))); err != nil {
		return nil, fmt.Errorf("%w\n%s", err, n.log(program))
	}
	if c.ptx {
		return n.ptx(program)
	}
	return n.cubin(program)
}

func (n *nvrtc) cubin(program uintptr) ([]byte, error) {
	var size uintptr
	if err := n.GetCUBINSize.call(program, uintptr(unsafe.Pointer(&size))); err != nil {
		return nil, err
	}
	cubin := make([]byte, size+1) // so that an empty one has an address
	err := n.GetCUBIN.call(program, uintptr(unsafe.Pointer(&cubin[0])))
	return cubin[:size], err
}

func (n *nvrtc) ptx(program uintptr) ([]byte, error) {
	var size uintptr
	if err := n.GetPTXSize.call(program, uintptr(unsafe.Pointer(&size))); err != nil {
		return nil, err
	}
	ptx := make([]byte, size+1) // so that an empty one has an address
	err := n.GetPTX.call(program, uintptr(unsafe.Pointer(&ptx[0])))
	return ptx[:size], err
}

// log is empty if it cannot be read: the failure that it would explain matters more.
func (n *nvrtc) log(program uintptr) []byte {
	var size uintptr
	n.GetProgramLogSize.result(program, uintptr(unsafe.Pointer(&size)))
	if size == 0 {
		return nil
	}
	log := make([]byte, size)
	n.GetProgramLog.result(program, uintptr(unsafe.Pointer(&log[0])))
	return bytes.TrimRight(log, "\n\x00")
}
