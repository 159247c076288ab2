package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/variable"
)

func compareCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "compare FILE FILE",
		Short: "Find the first step and variable at which two runs differ",
		Long:  "Find the first step and variable at which two runs differ, from the files that train --digests wrote.\nThe exit status is 0 only if they agree.",
		RunE: func(cmd *cobra.Command, paths []string) error {
			if len(paths) != 2 {
				return errors.New("compare needs two files, each from lockstep train --digests")
			}
			comparison, err := compareFiles(paths[0], paths[1])
			if err != nil {
				return err
			}
			if err := printResult(cmd, comparison); err != nil || len(comparison.Variables) == 0 {
				return err
			}
			return errReported
		},
	}
}

func compareFiles(firstPath, secondPath string) (variable.Comparison, error) {
	first, err := os.Open(firstPath)
	if err != nil {
		return variable.Comparison{}, err
	}
	defer first.Close() //nolint:errcheck // it is only read
	second, err := os.Open(secondPath)
	if err != nil {
		return variable.Comparison{}, err
	}
	defer second.Close() //nolint:errcheck // it is only read
	comparison, err := variable.CompareDigests(first, second)
	if err != nil {
		return variable.Comparison{}, fmt.Errorf("comparing %q with %q: %w", firstPath, secondPath, err)
	}
	return comparison, nil
}

// appendToDigests keeps what the file has, since the job may be resuming.
func appendToDigests(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return nil, fmt.Errorf("%w; give a file that can be written", err)
	}
	if err := beginLine(file); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// beginLine refuses a file that holds something else, and ends a last line that was cut short.
func beginLine(file *os.File) error {
	info, err := file.Stat()
	if err != nil || info.Size() == 0 {
		return err
	}
	head, last := make([]byte, min(info.Size(), 16)), make([]byte, 1)
	_, headErr := file.ReadAt(head, 0)
	_, lastErr := file.ReadAt(last, info.Size()-1)
	switch {
	case headErr != nil || lastErr != nil:
		return errors.Join(headErr, lastErr)
	case !bytes.Contains(head, []byte(`{"step":`)):
		return fmt.Errorf("%q holds something else than digests; give a new file, or that of the run to resume", file.Name())
	case last[0] != '\n':
		_, err = file.WriteString("\n")
	}
	return err
}
