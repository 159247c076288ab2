package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

type runFlags struct {
	model, data, out string
	batch            int
	seed             uint64
	tableFlags
	deviceFlags
}

type runResult struct {
	Outputs map[string]tensor.Shape `json:"outputs"`
	Seconds float64                 `json:"seconds"` // of the model alone
	Kernels string                  `json:"kernels"`
}

func (r runResult) String() string {
	var outputs []string
	for _, name := range slices.Sorted(maps.Keys(r.Outputs)) {
		outputs = append(outputs, fmt.Sprintf("output %s %v", plaintext.Of(name), r.Outputs[name]))
	}
	return fmt.Sprintf("wrote %s, computed in %.3g s (%s kernels)", strings.Join(outputs, ", "), r.Seconds, r.Kernels)
}

func runCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Run an ONNX model on some data",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.model, "model", "", "ONNX `file`")
	flags.StringVar(&f.data, "data", "", "a CSV, TSV or Parquet `file`; a folder of images; an .npz or .safetensors file with an array for each input; or an .npy file for the only one")
	flags.StringVar(&f.out, "out", "", "`file` to write: a row for each example, with its class, if the name ends in .csv, and else each output as safetensors")
	flags.IntVar(&f.batch, "batch", 0, "`rows` to run at a time (default all)")
	flags.Uint64Var(&f.seed, "seed", 0, "seed, for a model that draws random values")
	f.tableFlags.addTo(cmd)
	f.deviceFlags.addTo(cmd)
	return cmd
}

func (f *runFlags) check(cmd *cobra.Command) error {
	switch extension := strings.ToLower(filepath.Ext(f.out)); {
	case f.model == "" || f.out == "":
		return errors.New("--model and --out are needed; see lockstep run --help")
	case cmd.Flag("batch").Changed && f.batch < 1:
		return fmt.Errorf("--batch is %d, but must be 1 or more", f.batch)
	case sameFile(f.out, f.data) || slices.Contains([]string{".onnx", ".npz", ".npy", ".parquet", ".tsv", ".json", ".gz"}, extension) || sameFile(f.out, f.model):
		return fmt.Errorf("--out is %q, but must be a safetensors file of its own, or a .csv file", f.out)
	}
	return cmp.Or(checkRules(cmd, f.rules()), checkRules(cmd, onlyFor(tableFlagNames, formatOf(f.data), csvFormat, parquetFormat)), atomicfile.Check(f.out))
}

func (f *runFlags) run(cmd *cobra.Command) error {
	if err := f.check(cmd); err != nil {
		return err
	}
	devices, kernels, err := f.open(1, nil)
	if err != nil {
		return err
	}
	defer closeAll(devices) //nolint:errcheck // the results are out by then
	m, err := onnx.Load(cmd.Context(), devices[0], f.model, onnx.WithoutTraining())
	if err != nil {
		return err
	}
	data, names, err := f.read(cmd, m)
	if err != nil {
		return err
	}
	inputs, unused, err := data.inputs(m.Inputs(), data.find(defaultLabel))
	if err != nil {
		return err
	}
	if len(unused) > 0 {
		loggerTo(cmd.ErrOrStderr()).Warn("arrays that are no inputs of the model are left out", "names", unused)
	}
	start := time.Now()
	outputs, err := f.compute(cmd, devices[0], m, data, inputs)
	if err != nil {
		return err
	}
	result := runResult{map[string]tensor.Shape{}, time.Since(start).Seconds(), kernels}
	for i, output := range m.Outputs() {
		result.Outputs[output.Name] = append(tensor.Shape{}, outputs[i].Shape()...)
	}
	err = atomicfile.Write(f.out, func(w io.Writer) error {
		if extensionOf(f.out) != ".csv" {
			return writeOutputs(w, m.Outputs(), outputs)
		}
		rows, err := data.rowsOf(inputs)
		if err != nil {
			return fmt.Errorf("a .csv file has a row for each example: %w", err)
		}
		return names.writeCSV(w, m.Outputs(), outputs, rows)
	})
	if err != nil {
		return err
	}
	return printResult(cmd, result)
}

func (f *runFlags) read(cmd *cobra.Command, m *onnx.Model) (a arrays, l legend, err error) {
	switch format := formatOf(f.data); {
	case f.data == "" && len(m.Inputs()) > 0:
		return a, l, fmt.Errorf("the model has inputs, such as %q; give them with --data", m.Inputs()[0].Name)
	case f.data == "":
		return a, l, nil
	case format == idxFormat:
		return a, l, fmt.Errorf("--data %q is a folder, and not of tables or images; to evaluate a model on IDX files, use lockstep train --steps 0 --validation", f.data)
	case format == arrayFormat:
		a, err = readArrays("--data", f.data)
		return a, l, err
	case format == imageFormat:
		a, l, err = f.readImages(cmd.Context(), m)
	default:
		a, l, err = f.readInputs(cmd, m)
	}
	if err != nil {
		return a, l, fmt.Errorf("--data: %w", inFlagTerms(err))
	}
	return a, l, nil
}

// readInputs encodes a table as the model's training did. Nothing can be learned from it.
func (f *runFlags) readInputs(cmd *cobra.Command, m *onnx.Model) (a arrays, l legend, _ error) {
	ctx, logger := cmd.Context(), loggerTo(cmd.ErrOrStderr())
	files, err := f.openTable(f.data, formatOf(f.data))
	if err == nil {
		err = checkHasRows(ctx, files, f.data)
	}
	if err != nil {
		return a, l, err
	}
	var e *encoding
	saved := m.Metadata()[encoderKey]
	if saved != "" {
		e, l.classes, err = savedInputs(saved, m.Inputs())
		warnOfUnusedChoices(ctx, logger, f.choices(), "")
	} else {
		e, err = f.plainInputs(ctx, files, m.Inputs())
	}
	if err != nil {
		return a, l, err
	}
	e.warnOfUnseenValues(ctx, logger, files)
	fields, err := e.read(ctx, files)
	if err != nil && saved != "" {
		err = rewordedError{err, savedTerms}
	}
	a = arrays{path: f.data, byName: map[string]*tensor.Tensor{}}
	for i, field := range fields {
		a.byName[m.Inputs()[i].Name] = field
	}
	return a, l, err
}

func writeOutputs(w io.Writer, values []onnx.Value, outputs []*tensor.Tensor) error {
	header, byName := tensorfile.Header{}, map[string]*tensor.Tensor{}
	for i, output := range values {
		if y := outputs[i]; byName[output.Name] == nil {
			header.Entries = append(header.Entries, tensorfile.Entry{Name: output.Name, DType: y.DType(), Shape: y.Shape()})
			byName[output.Name] = y
		}
	}
	return tensorfile.WriteSafetensors(w, header, false, func(e tensorfile.Entry, write func([]byte) error) error { return write(byName[e.Name].Bytes()) })
}

// compute does all batches in one step, which keeps the other cores at hand between them.
func (f *runFlags) compute(cmd *cobra.Command, device customdevice.Device, m *onnx.Model, data arrays, inputs []*tensor.Tensor) (outputs []*tensor.Tensor, _ error) {
	var seed ops.Option
	if cmd.Flag("seed").Changed {
		seed = ops.WithSeed(f.seed, 0)
	}
	err := ops.Run(cmd.Context(), device, func(s *ops.Scope) (err error) {
		if f.batch == 0 {
			outputs, err = callOnce(s, m, inputs)
			return err
		}
		rows, err := data.rowsOf(inputs)
		if err != nil {
			return fmt.Errorf("--batch: %w", err)
		}
		outputs, err = callInBatches(s, m, inputs, rows, min(f.batch, rows))
		return err
	}, seed)
	if errors.Is(err, step.ErrNoSeed) {
		return nil, fmt.Errorf("%q draws random values, which lockstep takes from a generator of its own; pass --seed to allow that", f.model)
	}
	return outputs, err
}

func callInBatches(s *ops.Scope, m *onnx.Model, inputs []*tensor.Tensor, rows, batch int) ([]*tensor.Tensor, error) {
	whole := make([]*tensor.Tensor, len(m.Outputs()))
	for start := 0; start < rows; start += batch {
		count := min(batch, rows-start)
		parts := make([]*tensor.Tensor, len(inputs))
		for i, x := range inputs {
			parts[i], _ = x.Rows(start, start+count) // which it has
		}
		outputs, err := callOnce(s, m, parts)
		if err != nil {
			return nil, err
		}
		for i, y := range outputs {
			shape := y.Shape()
			if len(shape) == 0 || shape[0] != count || whole[i] != nil && !shape[1:].Equal(whole[i].Shape()[1:]) {
				return nil, fmt.Errorf("output %q has the shape %v for %d rows, so batches cannot be joined; leave out --batch", m.Outputs()[i].Name, shape, count)
			}
			if whole[i] == nil {
				shape[0] = rows
				if whole[i], err = tensor.Zeros(y.DType(), shape...); err != nil {
					return nil, err
				}
			}
			copy(whole[i].Bytes()[len(y.Bytes())/count*start:], y.Bytes())
		}
	}
	return whole, nil
}

// callOnce leaves no handle behind.
func callOnce(s *ops.Scope, m *onnx.Model, inputs []*tensor.Tensor) (outputs []*tensor.Tensor, err error) {
	s.Tidy(func(s *ops.Scope) []ops.Handle {
		handles := make([]ops.Handle, len(inputs))
		for i, x := range inputs {
			handles[i] = ops.Const(s, x)
		}
		for _, h := range m.Call(s, handles...) {
			y, readErr := h.Read(s.Context())
			outputs, err = append(outputs, y), cmp.Or(err, readErr)
		}
		return nil
	})
	return outputs, err
}
