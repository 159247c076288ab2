package nn

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A GenerateOption adjusts [Generate].
type GenerateOption func(*generation)

type generation struct {
	temperature float64
	seed        uint64
	stops       []int64
}

// WithSampling draws each token from softmax(logits/temperature). A temperature of 0 takes the likeliest token.
func WithSampling(temperature float64, seed uint64) GenerateOption {
	return func(g *generation) { g.temperature, g.seed = temperature, seed }
}

// WithStopTokens ends the sequence early when one of these tokens is generated. That token is the last of the result.
func WithStopTokens(tokens ...int64) GenerateOption {
	return func(g *generation) { g.stops = append(g.stops, tokens...) }
}

// Generate continues the prompt by count tokens, and returns only the new ones. By default it takes the likeliest each time.
//
// It calls decoder once, with the length of the prompt plus count. The decoder makes the state of one sequence, such as a
// [KVCache] for each attention layer, which lasts until Generate returns. It returns a function from the tokens that it has
// not seen yet, as int64s of shape [1, positions], to logits of shape [1, positions, vocabulary]. The logits of the last
// position are enough. That function runs in inference mode, and is traced as in package function: once for the prompt, and
// once for all the tokens after it.
func Generate(ctx context.Context, device customdevice.Device, prompt []int64, count int, decoder func(b *Builder, positions int) Func,
	options ...GenerateOption,
) ([]int64, error) {
	var g generation
	option.Apply(&g, options)
	switch {
	case ctx == nil || decoder == nil:
		return nil, invalid.Argument("generating needs a context and a decoder")
	case len(prompt) == 0:
		return nil, invalid.Argument("the prompt is empty; give at least the token that begins a sequence")
	case count < 0 || count > math.MaxInt-len(prompt):
		return nil, invalid.Argument("cannot generate %d tokens; ask for 0 or more, and no more than the memory holds", count)
	case !(g.temperature >= 0):
		return nil, invalid.Argument("the temperature is %v; it must be 0 or more", g.temperature)
	}
	logitsOf, state, err := Build(ctx, device, g.seed, func(b *Builder) Func { return decoder(b, len(prompt)+count) })
	if err != nil {
		return nil, err
	}
	defer func() {
		for _, v := range state {
			v.Destroy(ctx)
		}
	}()
	if logitsOf == nil {
		return nil, invalid.Argument("the decoder returned no function")
	}
	next := function.New("next token", func(s *ops.Scope, args []ops.Handle) []ops.Handle {
		return []ops.Handle{g.choose(s, logitsOf(s, args[0]))}
	})
	tokens := []int64{}
	for unseen := prompt; len(tokens) < count; {
		token, err := ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle {
			return next.Call(s.In(ops.Inference), parallel.Shard(s, [][]int64{unseen}))[0]
		}, ops.WithSeed(g.seed, uint64(len(tokens))))
		if err != nil {
			return nil, err
		}
		unseen, _ = tensor.View[int64](token) // which choose gives
		tokens = append(tokens, unseen[0])
		if slices.Contains(g.stops, unseen[0]) {
			break
		}
	}
	return tokens, nil
}

// coldest is the temperature up to which only the likeliest token has a chance, and dividing by it could overflow.
const coldest = 1e-20

// choose returns the token after the last position, mirrored and of shape [1, 1].
func (g *generation) choose(s *ops.Scope, logits ops.Handle) ops.Handle {
	if logits.Err() != nil {
		return logits
	}
	if len(logits.Type().Shape()) != 3 || logits.Dim(1) < 1 {
		return s.Fail("Generate", invalid.Argument("the decoder gave %v; it must give logits of shape [1, positions, vocabulary]", logits.Type()))
	}
	logits = ops.Slice(s, logits, 1, -1, ops.End)
	var token ops.Handle
	if g.temperature > coldest {
		token = ops.Categorical(s, ops.Scale(s, logits, 1/g.temperature))
	} else {
		ops.Assert(s, ops.AllFinite(s, ops.Max(s, logits, -1)), "the decoder's logits have a finite one, and neither a NaN nor +Inf; check its weights")
		token = ops.ArgMax(s, logits, -1)
	}
	if token.Type().Kind == customdevice.PerDevice {
		token = parallel.AllGather(s, token)
	}
	if token.Err() == nil && token.Len() != 1 {
		return s.Fail("Generate", invalid.Argument("the decoder gave logits for %d sequences; it must give them for one", token.Len()))
	}
	return token
}
