package file

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

const external = 1 // a tensor's data location

// readExternal brings the tensors that lie in other files into the model.
func (s *Source) readExternal(folder string, mayDefer bool) error {
	room := tensorfile.DefaultLimit()
	for i, t := range tensorsOf(s.Model) {
		if t.GetDataLocation() != external {
			continue
		}
		dtype, known := DType(t.GetDataType())
		if !known {
			continue // and is refused along with all else that is unsupported
		}
		size, err := shapeOf(t).Bytes(dtype)
		if err != nil {
			return invalid.Argument("tensor %q: %w", t.GetName(), err)
		}
		waits := mayDefer && i < len(s.Graph.Initializers) && canWait(t, int64(size))
		if !waits { // otherwise the devices' limits hold
			room -= int64(size)
		}
		if room < 0 {
			return tensor.Errorf(tensor.ResourceExhausted, "its tensors take more than %d bytes, a third of this machine's memory; use a larger machine", tensorfile.DefaultLimit())
		}
		keys := map[string]string{}
		for _, entry := range t.ExternalData {
			keys[entry.GetKey()] = entry.GetValue()
		}
		read, err := externalReader(folder, keys, int64(size))
		if err == nil {
			err = s.attach(t, read, int64(size), waits)
		}
		if err != nil {
			return fmt.Errorf("tensor %q lies in %q, but %w", t.GetName(), keys["location"], err)
		}
		t.DataLocation, t.ExternalData = nil, nil
	}
	return nil
}

// externalReader checks that a tensor of so many bytes is there. Each read opens its file anew, since there may be thousands.
func externalReader(folder string, keys map[string]string, size int64) (reader, error) {
	offset, err := strconv.ParseInt(cmp.Or(keys["offset"], "0"), 10, 64)
	if err != nil || offset < 0 || keys["length"] != "" && keys["length"] != strconv.FormatInt(size, 10) {
		return nil, tensor.Errorf(tensor.DataLoss, "offset %q and length %q do not describe its %d bytes; export the model again", keys["offset"], keys["length"], size)
	}
	read := func(data []byte, within int64) error {
		file, length, err := openInside(folder, filepath.FromSlash(keys["location"]))
		if err != nil {
			return err
		}
		defer file.Close() //nolint:errcheck // it is only read
		start := make([]byte, 32)
		n, _ := file.ReadAt(start, 0) // the data may be shorter, and a failure shows when they are read
		if err := tensorfile.CheckNoPointer(start[:n]); err != nil {
			return err
		}
		if offset > length-size {
			return tensor.Errorf(tensor.DataLoss, "that is cut short at %d bytes; download or export it again", length)
		}
		return readerOf(file, offset)(data, within)
	}
	return read, read(nil, 0)
}

// openInside opens a regular file that neither its path nor a link takes out of the folder.
func openInside(folder, name string) (file *os.File, length int64, _ error) {
	if folder == "" {
		return nil, 0, invalid.Argument("the model has no folder; load it by its path")
	}
	root, err := os.OpenRoot(folder)
	if err != nil {
		return nil, 0, tensorfile.Unreadable(err)
	}
	defer root.Close() //nolint:errcheck // its files stay open
	info, err := root.Stat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, 0, tensor.Errorf(tensor.NotFound, "there is no such file; put it beside the model")
	case errors.Is(err, fs.ErrPermission):
		return nil, 0, tensorfile.Unreadable(err)
	case err != nil || !info.Mode().IsRegular():
		return nil, 0, tensor.Errorf(tensor.PermissionDenied, "that is no regular file inside the model's folder; copy the data there, in place of any link")
	}
	file, err = root.Open(name)
	if err != nil {
		return nil, 0, tensorfile.Unreadable(err)
	}
	return file, info.Size(), nil
}
