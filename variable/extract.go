package variable

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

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
	metadata, stored := maps.Clone(weights.in.checkpoint.Metadata), weights.in.stored
	var job jobState
	_ = json.Unmarshal([]byte(metadata[jobKey]), &job) // a checkpoint from elsewhere has none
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

// jobKey is that of the metadata in which train.Fit keeps its own state.
const jobKey = "train"

// jobState is the part of that state which says what the tensors are.
type jobState struct {
	ReducerState []string `json:"reducer_state"` // the names of variables
	Copies       []string `json:"copies"`        // the suffixes of the copies of the weights
	Result       string   `json:"result"`        // the suffix of those that the job would end with, if any
}

// isCopy reports whether a tensor is such a copy of another.
func (job jobState) isCopy(name string, stored map[string]tensorfile.Entry) bool {
	original, suffix := splitSuffix(name)
	return slices.Contains(job.Copies, suffix) && stored[original].Name != ""
}

// resultFor returns the tensor with the value that the job would end with.
func (job jobState) resultFor(e tensorfile.Entry, stored map[string]tensorfile.Entry) tensorfile.Entry {
	name, replica := splitReplica(e.Name)
	if result, found := stored[name+job.Result+replica]; found && result.Type() == e.Type() {
		return result
	}
	return e
}

// splitSuffix takes w.velocity@1 apart, into w@1 and .velocity.
func splitSuffix(name string) (original, suffix string) {
	name, replica := splitReplica(name)
	owner := ownerOf(name)
	return owner + replica, name[len(owner):]
}

// splitReplica takes w@1 apart, into w and @1.
func splitReplica(name string) (variable, replica string) {
	at := strings.LastIndexByte(name, '@')
	if at < len(ownerOf(name)) {
		return name, ""
	}
	return name[:at], name[at:]
}

// reducerTensors returns the names of those that hold the reducer's state.
func (job jobState) reducerTensors(stored map[string]tensorfile.Entry) map[string]bool {
	names := map[string]bool{}
	for _, name := range job.ReducerState {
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
	owner, slot := splitSuffix(e.Name)
	parameter, found := stored[owner]
	switch slot {
	case ".velocity", ".sum", ".exp_avg", ".exp_avg_sq":
		return found && parameter.DType.IsFloat() && parameter.Type() == e.Type()
	case ".step":
		return stored[owner+".exp_avg"].Name != "" || stored[owner+".exp_avg@0"].Name != ""
	}
	return false
}
