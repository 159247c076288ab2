package main

import (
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
