package main

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// generate returns so many tokens after the prompt: the likeliest, or at a temperature above 0 random ones.
func (m *llama) generate(ctx context.Context, device customdevice.Device, prompt []int64, count int, temperature float64, seed uint64) ([]int64, error) {
	caches, _, err := nn.Build(ctx, device, 0, func(b *nn.Builder) map[*block]*nn.KVCache {
		caches := map[*block]*nn.KVCache{}
		for i, block := range m.blocks {
			caches[block] = nn.NewKVCache(b, fmt.Sprint("cache.", i), 1, len(prompt)+count, m.KeyHeads, m.HeadSize)
		}
		return caches
	})
	if err != nil {
		return nil, err
	}
	// One trace takes the prompt, and one all the tokens after it.
	next := function.New("next token", func(s *ops.Scope, args []ops.Handle) []ops.Handle {
		logits := m.head.Forward(s, ops.Slice(s, m.states(s, args[0], caches), 1, -1, ops.End))
		if temperature > 0 {
			return []ops.Handle{ops.Categorical(s, ops.Scale(s, logits, 1/temperature))}
		}
		return []ops.Handle{ops.ArgMax(s, logits, -1)}
	})
	tokens := []int64{}
	for unseen := prompt; len(tokens) < count; {
		token, err := ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle {
			return next.Call(s.In(ops.Inference), ops.Const(s, [][]int64{unseen}))[0]
		}, ops.WithSeed(seed, uint64(len(tokens))))
		if err != nil {
			return nil, err
		}
		unseen, _ = tensor.View[int64](token) // which both ops give
		tokens = append(tokens, unseen...)
	}
	return tokens, nil
}
