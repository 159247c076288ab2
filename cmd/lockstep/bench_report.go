package main

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"
)

type collectiveRow struct {
	Peer       string  `json:"peer"`
	Collective string  `json:"collective"`
	Members    int     `json:"members"`
	Bytes      int     `json:"bytes"`
	DType      string  `json:"dtype,omitempty"`
	Iterations int     `json:"iterations"`
	NsPerOp    int64   `json:"ns_per_op"`
	AlgBW      float64 `json:"algbw"` // in GB/s, which is bytes a nanosecond
	BusBW      float64 `json:"busbw"`
	MemcpyNs   *int64  `json:"memcpy_ns,omitempty"`
}

// The columns have fixed widths, so that each row can be printed as soon as it is measured.
const (
	collectiveColumns = "%-13s %7v %12v %8s %14s %12s %12s"
	copyColumn        = " %14s"
)

// header has the columns that this row has.
func (r collectiveRow) header() string {
	text := fmt.Sprintf(collectiveColumns, "collective", "members", "bytes", "type", "time(us)", "algbw(GB/s)", "busbw(GB/s)")
	if r.MemcpyNs != nil {
		text += fmt.Sprintf(copyColumn, "copy(us)")
	}
	return text
}

func (r collectiveRow) String() string {
	text := fmt.Sprintf(collectiveColumns,
		r.Collective, r.Members, r.Bytes, cmp.Or(r.DType, "-"), microseconds(r.NsPerOp), decimal(r.AlgBW), decimal(r.BusBW))
	if r.MemcpyNs != nil {
		text += fmt.Sprintf(copyColumn, microseconds(*r.MemcpyNs))
	}
	return text
}

func microseconds(ns int64) string { return decimal(float64(ns) / 1e3) }

func decimal(x float64) string { return fmt.Sprintf("%.3f", x) }

// printHeader prints nothing with --json.
func printHeader(cmd *cobra.Command, first collectiveRow) error {
	asJSON, err := cmd.Flags().GetBool("json")
	if err != nil || asJSON {
		return err
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), first.header())
	return err
}
