package tensorfile

import (
	"bytes"

	"github.com/lockstep/lockstep/tensor"
)

// CheckNoPointer refuses what a clone without Git LFS has in place of a large file. It needs the first 10 bytes.
func CheckNoPointer(start []byte) error {
	if bytes.HasPrefix(start, []byte("version ht")) { // the start of "version https://git-lfs", and of no format of tensors
		return tensor.Errorf(tensor.DataLoss, "a Git LFS pointer stands in place of the real file; fetch that with git lfs pull")
	}
	return nil
}
