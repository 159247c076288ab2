package main

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/dataset/tabular"
)

// A format is a kind of data, in words for a message.
type format string

const (
	arrayFormat   format = "a file of arrays"
	idxFormat     format = "IDX files"
	csvFormat     format = "CSV files"
	parquetFormat format = "Parquet files"
	imageFormat   format = "a folder of images"
)

var formatsByExtension = map[string]format{
	".csv": csvFormat, ".tsv": csvFormat, ".parquet": parquetFormat, ".pq": parquetFormat, ".png": imageFormat, ".jpg": imageFormat, ".jpeg": imageFormat,
}

func extensionOf(path string) string {
	return filepath.Ext(strings.TrimSuffix(strings.ToLower(path), ".gz"))
}

// formatOf goes by names alone. No path stands for the built-in sample.
func formatOf(path string) format {
	if path == "" {
		return idxFormat
	}
	if entries, err := os.ReadDir(path); err == nil {
		return formatOfFolder(path, entries)
	}
	if f := formatsByExtension[extensionOf(path)]; f == csvFormat || f == parquetFormat {
		return f
	}
	return arrayFormat
}

// formatOfFolder prefers images to tables, since a folder of images often has a list of them too.
func formatOfFolder(path string, entries []fs.DirEntry) format {
	if slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return strings.Contains(e.Name(), "-ubyte") }) {
		return idxFormat
	}
	found := idxFormat // whose reader says what an empty folder lacks
	_ = fs.WalkDir(os.DirFS(path), ".", func(name string, e fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return nil //nolint:nilerr // the format's own reader reports what it cannot read
		}
		f := formatsByExtension[extensionOf(name)]
		switch {
		case strings.HasPrefix(e.Name(), ".") && e.IsDir():
			return fs.SkipDir
		case f == imageFormat || f == "" && e.Type() == fs.ModeSymlink: // which may be a class's folder
			found = imageFormat
			return fs.SkipAll
		case f != "" && found != parquetFormat:
			found = f
		}
		return nil
	})
	return found
}

// A dataSet is what a flag names, as far as it can be read without the model. The zero value is no data.
type dataSet struct {
	flag, path string
	format     format
	arrays     arrays
	table      *tabular.Files
}

func (d dataSet) isTraining() bool { return d.flag == "--data" }

// openData opens --data, and the test set: --validation, or else that of an IDX folder.
func (f *trainFlags) openData(cmd *cobra.Command) (training, test dataSet, err error) {
	if f.data != "" || f.validation == "" || f.trains(cmd) {
		training, test, err = f.openDataSet("--data", f.data)
	}
	if err == nil && f.validation != "" {
		var all dataSet
		all, test, err = f.openDataSet("--validation", f.validation)
		if test.format == "" {
			test = all
		}
	}
	if err != nil {
		return training, test, err
	}
	var rules []rule
	for _, group := range []struct {
		flags   []string
		formats []format
	}{
		{slices.Concat(tableFlagNames, learningFlagNames), []format{csvFormat, parquetFormat}},
		{imageFlagNames, []format{imageFormat}},
	} {
		if !slices.Contains(group.formats, test.format) {
			rules = append(rules, onlyFor(group.flags, training.format, group.formats...)...)
		}
	}
	for _, flag := range validationFlagNames {
		rules = append(rules, rule{flag, test.format != "", "given with --validation"})
	}
	return training, test, checkRules(cmd, rules)
}

// onlyFor refuses flags that would have no effect on data of a format.
func onlyFor(flags []string, given format, formats ...format) (rules []rule) {
	var names []string
	for _, f := range formats {
		names = append(names, string(f))
	}
	for _, flag := range flags {
		rules = append(rules, rule{flag, slices.Contains(formats, given), "given only for " + strings.Join(names, " or ")})
	}
	return rules
}

func (f *trainFlags) openDataSet(flag, path string) (all, test dataSet, err error) {
	all = dataSet{flag: flag, path: path, format: formatOf(path)}
	switch all.format {
	case idxFormat:
		test = all
		all.arrays, test.arrays, err = readFolder(path)
	case arrayFormat:
		all.arrays, err = readArrays(flag, path)
	case csvFormat, parquetFormat:
		all.table, err = f.openTable(path, all.format)
		if err != nil {
			err = fmt.Errorf("%s: %w", flag, inFlagTerms(err))
		}
	}
	return all, test, err
}

// examplesOf matches data with the model. The training data come first, since what is learned from them encodes the rest.
func (t *trainer) examplesOf(ctx context.Context, data dataSet) (e examples, err error) {
	switch {
	case data.table != nil:
		e, err = t.tableExamples(ctx, data)
		label, absent := data.table.Column(t.labelColumn())
		if absent == nil {
			err = inTargetTerms(err, label.Name)
		}
		if err != nil && t.inheritsEncoder {
			err = rewordedError{err, savedTerms}
		}
	case data.format == imageFormat:
		e, err = t.imageExamples(ctx, data)
	case data.format != "" && t.encoding != nil && isLearned(t.encoding.fields):
		err = fmt.Errorf("it is %s, to which the encoding of the training data's columns does not apply; give a table with the same columns", data.format)
	default:
		return data.arrays.examples(t.network.inputs, t.label, t.loss)
	}
	if err != nil {
		return e, fmt.Errorf("%s: %w", data.flag, inFlagTerms(err))
	}
	return e, e.labels.check(t.loss)
}
