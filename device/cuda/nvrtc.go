package cuda

import (
	"fmt"
	"path/filepath"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

// An nvrtc is NVIDIA's run-time compiler. It may compile several programs at once.
type nvrtc struct {
	nvrtcFunctions
	major, minor int32
}

func installNVRTC(release int) string {
	return fmt.Sprintf("install that of CUDA %d, as conda-forge's cuda-nvrtc, and set LOCKSTEP_NVRTC to the path of libnvrtc.so.%[1]d", release)
}

// loadNVRTC looks for that of a release of CUDA, or of an older one.
func loadNVRTC(release int) (*nvrtc, error) {
	so, err := dynlib.OpenNamed("LOCKSTEP_NVRTC", toolkitPaths("libnvrtc", release)...)
	if err != nil {
		return nil, fmt.Errorf("NVRTC cannot be loaded (%w); %s", err, installNVRTC(release))
	}
	n := &nvrtc{}
	if err := bind(so, &n.nvrtcFunctions, "nvrtc", n.explain); err != nil {
		return nil, fmt.Errorf("%w; NVRTC is needed: %s", err, installNVRTC(release))
	}
	var major, minor int32
	if n.Version.result(uintptr(unsafe.Pointer(&major)), uintptr(unsafe.Pointer(&minor))) != 0 || major == 0 {
		return nil, tensor.Errorf(tensor.NotFound, "%q is the toolkit's stub, which is only for linking; NVRTC is needed: %s", so.Path, installNVRTC(release))
	}
	n.major, n.minor = major, minor
	n.loadBuiltins(so.Path)
	return n, nil
}

// loadBuiltins loads the library that lies beside NVRTC. NVRTC asks the loader for it by name alone, which finds one
// that is loaded already, wherever it lies.
func (n *nvrtc) loadBuiltins(path string) {
	if filepath.Base(path) == path {
		return
	}
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return
	}
	_, _ = dynlib.Open(false, filepath.Join(filepath.Dir(path), n.builtins())) // NVRTC may find it elsewhere, and says if not
}

func (n *nvrtc) builtins() string { return fmt.Sprintf("libnvrtc-builtins.so.%d.%d", n.major, n.minor) }

// explain returns the error for a result of NVRTC.
func (n *nvrtc) explain(name string, result int32) error {
	code, remedy := tensor.Internal, ""
	switch result {
	case nvrtcOutOfMemory:
		code = tensor.ResourceExhausted
	case nvrtcBuiltinsFailure:
		code, remedy = tensor.NotFound, "; put "+n.builtins()+" beside NVRTC, and set LOCKSTEP_NVRTC to NVRTC's path"
	}
	return tensor.Errorf(code, "NVRTC: %s: %s%s", name, n.GetErrorString.text(uintptr(result)), remedy)
}

// architectures returns those that NVRTC compiles for.
func (n *nvrtc) architectures() ([]int32, error) {
	var count int32
	if err := n.GetNumSupportedArchs.call(uintptr(unsafe.Pointer(&count))); err != nil || count == 0 {
		return nil, err
	}
	all := make([]int32, count)
	err := n.GetSupportedArchs.call(uintptr(unsafe.Pointer(&all[0])))
	return all, err
}
