package variable

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/tensorfile"
)

// jobKey is that of the metadata in which train.Fit keeps its own state.
const jobKey = "train"

// jobState is the part of that state which says what the tensors are.
type jobState struct {
	ReducerState []string `json:"reducer_state"` // the names of variables
	Copies       []string `json:"copies"`        // the suffixes of the copies of the weights
	Result       string   `json:"result"`        // the suffix of those that the job would end with, if any
}

func jobStateOf(c Checkpoint) (job jobState) {
	_ = json.Unmarshal([]byte(c.Metadata[jobKey]), &job) // a checkpoint from elsewhere has none
	return job
}

// isCopy reports whether a tensor is such a copy of another.
func (job jobState) isCopy(name string, stored map[string]tensorfile.Entry) bool {
	original, suffix := splitSuffix(name)
	return slices.Contains(job.Copies, suffix) && stored[original].Name != ""
}

// resultFor returns the tensor with the value that the job would end with.
func (job jobState) resultFor(e tensorfile.Entry, stored map[string]tensorfile.Entry) tensorfile.Entry {
	name, replica := splitReplica(e.Name)
	for _, copyName := range []string{e.Name + job.Result, name + job.Result + replica} { // an @ may be part of a variable's own name
		result, found := stored[copyName]
		if found && result.Type() == e.Type() {
			return result
		}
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
