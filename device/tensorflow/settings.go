package tensorflow

import (
	"os"

	"github.com/lockstep/lockstep/internal/dynlib"
)

const tf32Override = "NVIDIA_TF32_OVERRIDE"

// defaults are the variables that TensorFlow and NVIDIA's libraries read once for the whole process.
var defaults = map[string]string{
	"TF_ENABLE_ONEDNN_OPTS": "0", // those CPU kernels keep memory for every shape that they have seen
	"TF_DETERMINISTIC_OPS":  "1", // an op that has no such kernel is Unimplemented, and so falls back
	tf32Override:            "0", // TF32 keeps 10 bits of a float32's mantissa in products and convolutions
}

// setDefaults must come before the library is loaded. It leaves alone what the user has set.
func setDefaults() {
	for name, value := range defaults {
		if _, chosen := os.LookupEnv(name); !chosen {
			_ = os.Setenv(name, value) // the name is valid
		}
	}
}

// turnOffTF32 covers the kernels that are not NVIDIA's. TensorFlow's own switch is only in its C++ interface, where it
// has had two names.
func turnOffTF32(so *dynlib.Library) {
	if os.Getenv(tf32Override) != "0" {
		return
	}
	for _, enable := range []string{"_ZN3tsl32enable_tensor_float_32_executionEb", "_ZN10tensorflow32enable_tensor_float_32_executionEb"} {
		if so.Has(enable) {
			dynlib.Call(so.Address(enable), 0)
		}
	}
}
