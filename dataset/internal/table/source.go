package table

import (
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// A Source is a file on disk, as it was when it was found.
type Source struct {
	Path    string
	Folders []string // between the folder that was named and the file
	Size    int64
	Stamp   uint64 // of the size and of both ends, so that a copy has the same
}

const stampedBytes = 64 << 10

// Find returns the files that paths, patterns and folders name. In a folder it takes those whose names are wanted, at any depth.
func Find(paths []string, wanted func(name string) bool) ([]Source, error) {
	if len(paths) == 0 {
		return nil, invalid.Argument("a table needs at least one file, folder or pattern")
	}
	var sources []Source
	for _, path := range paths {
		found, err := expand(path, wanted)
		if err != nil {
			return nil, err
		}
		sources = append(sources, found...)
	}
	for i := range sources {
		file, err := sources[i].stamp()
		if err != nil {
			return nil, err
		}
		_ = file.Close() // it was only read
	}
	return sources, nil
}

func expand(pattern string, wanted func(name string) bool) ([]Source, error) {
	matches := []string{pattern}
	_, err := os.Stat(pattern)
	if err != nil && strings.ContainsAny(pattern, "*?[") {
		matches, err = filepath.Glob(pattern)
		if err != nil {
			return nil, invalid.Argument("the pattern %q: %w", pattern, err)
		}
		matches = slices.DeleteFunc(matches, func(path string) bool { return hidden(filepath.Base(path)) })
	}
	var sources []Source
	for _, path := range matches {
		info, err := os.Stat(path)
		if err != nil {
			return nil, tensorfile.Unreadable(err)
		}
		if !info.IsDir() {
			sources = append(sources, Source{Path: path})
			continue
		}
		found, err := below(path, wanted)
		if err != nil {
			return nil, err
		}
		sources = append(sources, found...)
	}
	if len(sources) == 0 {
		return nil, tensor.Errorf(tensor.NotFound, "%s has no files of this format; check the path, or name the files themselves", plaintext.Of(pattern))
	}
	return sources, nil
}

// below refuses a link to a folder, which could lead to the same rows twice, or in a circle.
func below(folder string, wanted func(name string) bool) (sources []Source, _ error) {
	err := fs.WalkDir(os.DirFS(folder), ".", func(name string, entry fs.DirEntry, err error) error {
		path := filepath.Join(folder, name)
		switch {
		case err != nil:
			return tensorfile.Unreadable(err)
		case name == ".":
		case hidden(entry.Name()) && entry.IsDir():
			return fs.SkipDir
		case hidden(entry.Name()) || entry.IsDir():
		case entry.Type() == fs.ModeSymlink && isFolder(path):
			return invalid.Argument("%s is a link to a folder, which is not followed; name the folders themselves, as with a pattern", plaintext.Of(path))
		case wanted(entry.Name()):
			steps := strings.Split(name, "/")
			sources = append(sources, Source{Path: path, Folders: steps[:len(steps)-1]})
		}
		return nil
	})
	return sources, err
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// hidden reports whether a name is of the kind that writers give to their own records, such as _SUCCESS.
func hidden(name string) bool { return strings.HasPrefix(name, ".") || strings.HasPrefix(name, "_") }

// Open opens the file, unless it has changed.
func (s Source) Open() (*os.File, error) {
	now := s
	file, err := now.stamp()
	if err != nil {
		return nil, err
	}
	if now.Stamp != s.Stamp {
		_ = file.Close() // it was only read
		return nil, tensor.Errorf(tensor.FailedPrecondition, "%s has changed since it was opened; leave it alone while it is in use", plaintext.Of(s.Path))
	}
	return file, nil
}

// stamp sets the size and the stamp, and returns the open file.
func (s *Source) stamp() (*os.File, error) {
	info, err := os.Stat(s.Path)
	if err != nil {
		return nil, tensorfile.Unreadable(err)
	}
	if !info.Mode().IsRegular() {
		return nil, invalid.Argument("%s is not a regular file, and a table is read more than once; save it to a file", plaintext.Of(s.Path))
	}
	file, err := os.Open(s.Path)
	if err != nil {
		return nil, tensorfile.Unreadable(err)
	}
	s.Size = info.Size()
	hash := xxhash.NewWithSeed(uint64(s.Size))
	head := io.NewSectionReader(file, 0, stampedBytes)
	tail := io.NewSectionReader(file, max(s.Size-stampedBytes, 0), stampedBytes)
	if _, err := io.Copy(hash, io.MultiReader(head, tail)); err != nil {
		_ = file.Close() // it was only read
		return nil, tensorfile.Unreadable(err)
	}
	s.Stamp = hash.Sum64()
	return file, nil
}

// Mistaken returns an error if a file begins as one of the things that are often taken for a table of another format.
func Mistaken(path, head string) error {
	for _, other := range []struct{ start, remedy string }{
		{"version https://git-lfs", "a Git LFS pointer; fetch the data with git lfs pull"},
		{"PK\x03\x04", "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV"},
		{"\xd0\xcf\x11\xe0", "an Excel workbook; save the sheet as CSV"},
		{"PAR1\x15", "a Parquet file; open it as one"},
		{"\x1f\x8b", "compressed with gzip; unpack it, or if it is CSV, end its name with .gz"},
		{"<!DOCTYPE", "a web page; download the data itself"},
		{"<html", "a web page; download the data itself"},
	} {
		if strings.HasPrefix(head, other.start) {
			return invalid.Argument("%s is %s", plaintext.Of(path), other.remedy)
		}
	}
	return nil
}
