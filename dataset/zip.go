package dataset

import (
	"archive/zip"
	"errors"
	"io"

	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// unzip is a tensorfile.Unzip.
func unzip(content *io.SectionReader) (members []tensorfile.Member, _ error) {
	archive, err := zip.NewReader(content, content.Size())
	if archive == nil { // a name that would be unsafe as a path is only a name here
		return nil, err
	}
	for _, file := range archive.File {
		members = append(members, tensorfile.Member{Name: file.Name, Method: file.Method, Open: func() (io.ReadCloser, error) {
			r, err := file.Open()
			if errors.Is(err, zip.ErrAlgorithm) {
				return nil, errors.ErrUnsupported
			}
			return member{r}, err
		}})
	}
	return members, nil
}

// A member gives a code to the damage that archive/zip finds.
type member struct{ io.ReadCloser }

func (m member) Read(p []byte) (int, error) {
	n, err := m.ReadCloser.Read(p)
	if errors.Is(err, zip.ErrChecksum) || errors.Is(err, zip.ErrFormat) {
		err = tensor.Errorf(tensor.DataLoss, "the compressed data is damaged or truncated (%w); get a sound copy", err)
	}
	return n, err
}
