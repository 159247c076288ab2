package variable

import (
	"cmp"
	"context"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// ExtractWeights writes the variables and the metadata of a checkpoint, sharded or not, as the file that [SaveWeightsWith]
// would. A folder stands for its newest checkpoint. It needs no model and no device, and little memory.
//
// It leaves out what only train.Fit needs: the state of package train's optimizers, such as w.velocity beside w, and that of a
// job's Reducer. If the job keeps its best weights or an average, the file has those in place of the last step's.
func ExtractWeights(checkpoint, path string) error {
	checkpoint = newestIn(checkpoint)
	weights, err := OpenWeights(checkpoint)
	if err != nil {
		return err
	}
	defer weights.Close()
	if !weights.in.isCheckpoint {
		return invalid.Argument("%q is no checkpoint; it holds plain weights already", checkpoint)
	}
	if weights.includes(path) {
		return invalid.Argument("%q is a file of the checkpoint; write the weights elsewhere", path)
	}
	metadata, stored, job := maps.Clone(weights.in.checkpoint.Metadata), weights.in.stored, weights.in.job
	delete(metadata, jobKey)
	header, ofReducer := newHeader(prefixed(metadata)), job.reducerTensors(stored)
	for _, e := range stored {
		if !ofReducer[e.Name] && !isOptimizerState(e, stored) && !job.isCopy(e.Name, stored) {
			header.Entries = append(header.Entries, e)
		}
	}
	return atomicfile.Write(path, func(w io.Writer) error {
		return tensorfile.WriteSafetensors(w, header, false, func(e tensorfile.Entry, write func([]byte) error) (writeErr error) {
			e = job.resultFor(e, stored)
			err := weights.pieces(e, allRows(e))(func(_ int, piece *tensor.Tensor) {
				if writeErr == nil {
					writeErr = write(piece.Bytes())
				}
			})
			return cmp.Or(weights.named(err), writeErr)
		})
	})
}

// newestIn returns the newest checkpoint of a folder that has some, and any other path as it is.
func newestIn(path string) string {
	names, _ := folder(path).List(context.Background()) // a file has none
	if steps := stepsAmong(names); steps != nil {
		return folder(path).path(nameOf(slices.Max(steps)))
	}
	return path
}

// includes reports whether a path is that of the checkpoint's own file, or of a part.
func (w *Weights) includes(path string) bool {
	target, _ := os.Stat(path) // SameFile is false for a file that is missing
	isTarget := func(path string) bool {
		info, _ := os.Stat(path)
		return os.SameFile(info, target)
	}
	return isTarget(w.path) || slices.ContainsFunc(w.in.parts.Files, func(name string) bool { return isTarget(beside(w.path, name)) })
}
