package variable

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// ExtractWeights writes the variables of a checkpoint, sharded or not, as the file that [SaveWeights] would. A folder stands for its
// newest checkpoint. It leaves out the state of package train's optimizers, such as w.velocity beside w, and that of a job's
// Reducer. It needs no model and no device, and little memory.
func ExtractWeights(checkpoint, path string) error {
	names, _ := folder(checkpoint).List(context.Background()) // a file has none
	if steps := stepsAmong(names); steps != nil {
		checkpoint = folder(checkpoint).path(nameOf(slices.Max(steps)))
	}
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
	header := newHeader(nil)
	ofReducer := reducerState(weights.in.checkpoint, weights.in.stored)
	for _, e := range weights.in.stored {
		if !ofReducer[e.Name] && !isOptimizerState(e, weights.in.stored) {
			header.Entries = append(header.Entries, e)
		}
	}
	return atomicfile.Write(path, func(w io.Writer) error {
		return tensorfile.WriteSafetensors(w, header, false, func(e tensorfile.Entry, write func([]byte) error) (writeErr error) {
			err := weights.pieces(e, allRows(e))(func(_ int, piece *tensor.Tensor) {
				if writeErr == nil {
					writeErr = write(piece.Bytes())
				}
			})
			return cmp.Or(weights.named(err), writeErr)
		})
	})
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

// reducerState returns the names of the tensors that hold it. Their variables are listed in the metadata that train.Fit writes.
func reducerState(c Checkpoint, stored map[string]tensorfile.Entry) map[string]bool {
	var job struct {
		Variables []string `json:"reducer_state"`
	}
	_ = json.Unmarshal([]byte(c.Metadata["train"]), &job) // a checkpoint from elsewhere lists none
	names := map[string]bool{}
	for _, name := range job.Variables {
		v := Variable{name: name}
		if stored[name].Name != "" {
			names[name] = true
			continue
		}
		for replica := 0; stored[v.replicaName(replica)].Name != ""; replica++ {
			names[v.replicaName(replica)] = true
		}
	}
	return names
}

// isOptimizerState goes by the names and types that package train gives, so a variable such as embed.scale beside embed is kept.
func isOptimizerState(e tensorfile.Entry, stored map[string]tensorfile.Entry) bool {
	owner := ownerOf(e.Name)
	slot, replica, perDevice := strings.Cut(e.Name[len(owner):], "@")
	if perDevice {
		owner += "@" + replica
	}
	parameter, found := stored[owner]
	switch slot {
	case ".velocity", ".sum", ".exp_avg", ".exp_avg_sq":
		return found && parameter.DType.IsFloat() && parameter.Type() == e.Type()
	case ".step":
		return stored[owner+".exp_avg"].Name != "" || stored[owner+".exp_avg@0"].Name != ""
	}
	return false
}
