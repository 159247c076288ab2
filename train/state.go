package train

import (
	"fmt"
	"strconv"

	"github.com/lockstep/lockstep/dataset"
)

// stateKey is where a checkpoint's metadata has the job's state.
const stateKey = "train"

// state is what a job needs to resume, besides its variables. Its JSON is part of the checkpoint format.
type state struct {
	Seed        uint64            `json:"seed,string"`
	Examples    int               `json:"examples"`
	Skipped     int               `json:"skipped"`
	Cursor      dataset.Cursor    `json:"cursor"`
	Cursors     []dataset.Cursor  `json:"cursors,omitempty"` // of each process, if they differ
	Settings    map[string]string `json:"settings,omitempty"`
	LastEpoch   int               `json:"last_epoch"`
	LastLoss    string            `json:"last_loss"` // as text, since it may not be finite
	LastMetrics map[string]string `json:"last_metrics,omitempty"`

	Validation *validationState `json:"validation,omitempty"` // once there has been one
	Averaged   int              `json:"averaged,omitempty"`   // the steps in the average

	// variable.ExtractWeights reads these too.
	ReducerState []string `json:"reducer_state,omitempty"` // the variables' names
	Copies       []string `json:"copies,omitempty"`        // the suffixes of those of the weights
	Result       string   `json:"result,omitempty"`        // the suffix of the copies that the job would end with
}

type validationState struct {
	Goal string          `json:"goal"`
	Last evaluationState `json:"last"`
	Best evaluationState `json:"best"`
	plateau
}

type evaluationState struct {
	Step    int               `json:"step"`
	Metrics map[string]string `json:"metrics,omitempty"`
}

func stateOf(e Evaluation) evaluationState { return evaluationState{e.Step, asText(e.Metrics)} }

func (e evaluationState) evaluation() Evaluation { return Evaluation{e.Step, asNumbers(e.Metrics)} }

// asText keeps every bit, also of numbers that JSON has no form for.
func asText(metrics map[string]float64) map[string]string {
	texts := map[string]string{}
	for name, value := range metrics {
		texts[name] = fmt.Sprint(value)
	}
	return texts
}

func asNumbers(texts map[string]string) map[string]float64 {
	if len(texts) == 0 {
		return nil
	}
	metrics := map[string]float64{}
	for name, text := range texts {
		metrics[name], _ = strconv.ParseFloat(text, 64) // asText wrote it, under a checksum
	}
	return metrics
}
