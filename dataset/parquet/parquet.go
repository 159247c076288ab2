// Package parquet opens Parquet files as tables, for package tabular to encode.
package parquet

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/parquet-go/parquet-go/format"

	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// Open reads the footers of Parquet files. Each path is a file, a pattern as for filepath.Glob, or a folder, which stands for all
// files in and below it but those whose names begin with a dot or an underscore. A folder on the way that is named key=value gives
// its files a column. The paths keep their order, and the files of each are in the order of their names.
//
// Booleans, integers, floats, decimals, strings, and lists of those can be read, and dates as text such as 2024-02-29. A column
// of another type is an error only if a field uses it.
func Open(paths []string) (*tabular.Files, error) {
	sources, err := table.Find(paths, func(string) bool { return true })
	if err != nil {
		return nil, err
	}
	files := make([]table.File, len(sources))
	for i, source := range sources {
		files[i], err = openFile(source)
		if err != nil {
			return nil, err
		}
	}
	return (*tabular.Files)(table.NewSet(files)), nil
}

// A file is a table.File.
type file struct {
	source  table.Source
	rows    int64
	groups  []group
	columns []table.Column
	leaves  []leaf       // for the first columns
	keys    []table.Cell // for the rest, which folders give
}

// A group is a row group, with a chunk for each of the file's leaves.
type group struct {
	rows   int64
	chunks []chunk
}

// A chunk is where a column has its pages for one row group.
type chunk struct {
	codec                         format.CompressionCodec
	start, size, unpacked, values int64
}

func (f *file) Source() table.Source    { return f.source }
func (f *file) Columns() []table.Column { return f.columns }

func openFile(source table.Source) (*file, error) {
	handle, err := source.Open()
	if err != nil {
		return nil, err
	}
	defer handle.Close() //nolint:errcheck // it is only read
	head, err := io.ReadAll(io.LimitReader(handle, 64))
	if err != nil {
		return nil, tensorfile.Unreadable(err)
	}
	f := &file{source: source}
	if bytes.HasPrefix(head, []byte("PARE")) {
		return nil, f.explain(errEncrypted)
	}
	if !bytes.HasPrefix(head, []byte(magic)) {
		if err := table.Mistaken(source.Path, string(head)); err != nil {
			return nil, err
		}
	}
	if err := f.readFooter(handle); err != nil {
		return nil, f.explain(err)
	}
	f.addKeys()
	return f, nil
}

const magic = "PAR1"

var errEncrypted = tensor.Errorf(tensor.Unimplemented, "it is encrypted; write it without that")

func (f *file) readFooter(handle *os.File) error {
	var end [8]byte
	stop := f.source.Size - int64(len(end))
	_, err := handle.ReadAt(end[:], stop)
	size := int64(binary.LittleEndian.Uint32(end[:]))
	if err != nil || string(end[4:]) != magic || size > stop {
		return errors.New("it does not end with a footer, so it is cut short or is not Parquet")
	}
	var footer format.FileMetaData
	if _, err := decodeThrift(io.NewSectionReader(handle, stop-size, size), size, &footer); err != nil {
		return fmt.Errorf("its footer: %w", err)
	}
	if footer.EncryptionAlgorithm.Value != nil {
		return errEncrypted
	}
	stored, err := f.readSchema(footer.Schema)
	if err != nil {
		return err
	}
	for _, g := range footer.RowGroups {
		if len(g.Columns) != stored || g.NumRows < 0 || g.NumRows > footer.NumRows-f.rows {
			return errors.New("a row group does not fit the table")
		}
		chunks := make([]chunk, len(f.leaves))
		for i, l := range f.leaves {
			m := &g.Columns[l.index].MetaData
			chunks[i] = chunk{m.Codec, m.DataPageOffset, m.TotalCompressedSize, m.TotalUncompressedSize, m.NumValues}
			if m.DictionaryPageOffset > 0 {
				chunks[i].start = m.DictionaryPageOffset
			}
		}
		f.groups = append(f.groups, group{g.NumRows, chunks})
		f.rows += g.NumRows
	}
	if f.rows != footer.NumRows {
		return errors.New("its row groups do not add up to its rows")
	}
	return nil
}

// addKeys adds the columns of folders that are named as Hive names them.
func (f *file) addKeys() {
	for _, folder := range f.source.Folders {
		name, value, found := strings.Cut(folder, "=")
		name, value = unescape(name), unescape(value)
		if !found || slices.ContainsFunc(f.columns, func(c table.Column) bool { return c.Name == name }) {
			continue
		}
		kind, cell := table.Texts, text(value)
		n, err := strconv.ParseInt(value, 10, 64)
		switch {
		case value == "__HIVE_DEFAULT_PARTITION__":
			kind, cell = table.Empty, table.Cell{}
		case err == nil:
			kind, cell = table.Integers, table.Cell{Type: table.Int, Bits: uint64(n)}
		}
		f.columns = append(f.columns, table.Column{Name: name, Kind: kind})
		f.keys = append(f.keys, cell)
	}
}

func unescape(escaped string) string {
	plain, err := url.PathUnescape(escaped)
	if err != nil {
		return escaped
	}
	return plain
}

// explain names the file in an error, which unless it has a code means that the file is damaged.
func (f *file) explain(err error) error {
	if tensor.CodeOf(err) != tensor.Unknown {
		return fmt.Errorf("%s: %w", table.Name(f), err)
	}
	return tensor.Errorf(tensor.DataLoss, "%s is damaged, so fetch or write it again: %s", table.Name(f), plaintext.Of(err.Error()))
}
