package huggingface

import (
	"cmp"

	"github.com/lockstep/lockstep/nn"
)

// maxHeadSize keeps a damaged config from filling the memory with frequencies.
const maxHeadSize = 1 << 16

// rotaryConfig is what a config.json says of rotary positions.
type rotaryConfig struct {
	Base       float64 `json:"rope_theta"`
	Partial    float64 `json:"partial_rotary_factor"`
	Context    int     `json:"max_position_embeddings"`
	Original   int     `json:"original_max_position_embeddings"`
	Scaling    rope    `json:"rope_scaling"`    // of version 4
	Parameters rope    `json:"rope_parameters"` // of version 5
}

type rope struct {
	Type     string  `json:"rope_type"`
	OldType  string  `json:"type"`
	Base     float64 `json:"rope_theta"`
	Partial  float64 `json:"partial_rotary_factor"`
	Factor   float64 `json:"factor"`
	Low      float64 `json:"low_freq_factor"`
	High     float64 `json:"high_freq_factor"`
	Original int     `json:"original_max_position_embeddings"`

	// Some models have settings for each type of layer, in place of those above.
	Full    *struct{} `json:"full_attention"`
	Sliding *struct{} `json:"sliding_attention"`
}

// Rotary returns the rotary position embedding that config.json describes, for heads of the given size. Where the file lacks
// rope_theta or max_position_embeddings, defaultBase and defaultContext stand for them.
//
// It supports the rope types default and llama3. It refuses any other type, a partial_rotary_factor, and separate settings
// for each type of layer.
func (f *Folder) Rotary(headSize int, defaultBase float64, defaultContext int) (*nn.Rotary, error) {
	if f.isZero() {
		return nil, errNoFolder
	}
	c := rotaryConfig{Base: defaultBase, Context: defaultContext}
	if err := f.decode(&c); err != nil {
		return nil, err
	}
	// Where a setting is in several places, this is the order of transformers.
	r := cmp.Or(c.Scaling, c.Parameters)
	kind := cmp.Or(r.Type, r.OldType, "default")
	base := cmp.Or(r.Base, c.Base)
	context := cmp.Or(c.Original, r.Original, c.Context)
	switch {
	case r.Full != nil || r.Sliding != nil:
		return nil, f.refuse("it has rope_parameters for each type of layer; only one rotation for all is supported")
	case kind != "default" && kind != "llama3":
		return nil, f.refuse("rope_type is %q; only default and llama3 are supported", kind)
	case cmp.Or(r.Partial, c.Partial, 1) != 1:
		return nil, f.refuse("it has a partial_rotary_factor; only whole heads are supported")
	case !(base > 0):
		return nil, f.refuse("rope_theta is %v; it must be positive", base)
	case headSize < 2 || headSize%2 != 0 || headSize > maxHeadSize:
		return nil, f.refuse("head_dim is %d; it must be even, positive and at most %d", headSize, maxHeadSize)
	case kind == "default":
		return nn.NewRotary(headSize, base), nil
	case r.Factor <= 0 || r.Low <= 0 || r.High <= r.Low:
		return nil, f.refuse("llama3 scaling needs a factor, and a low_freq_factor below its high_freq_factor")
	}
	return nn.NewRotary(headSize, base).Stretched(r.Factor, r.Low, r.High, context), nil
}
