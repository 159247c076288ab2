// Recommender learns who clicks on what, from a user's name and the tags of an item. Its table has a million rows, of which a step
// changes only those that it looks up, and each of two replicas holds half.
package main

import (
	"context"
	"fmt"
	"log"
	"math/rand/v2"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

const rows, features, mostTags = 1_000_000, 8, 3

// A model scores the match of a user's vector with the mean of an item's.
type model struct{ table *nn.EmbeddingBag }

func newModel(b *nn.Builder) model {
	weight := b.Parameter("table.weight", nn.Normal(0.1), rows, features)
	return model{&nn.EmbeddingBag{Embedding: nn.Embedding{Weight: weight, Padding: new(0)}, Mean: true}}
}

func (m model) logits(s *ops.Scope, fields []ops.Handle) ops.Handle {
	return ops.Sum(s, ops.Mul(s, m.table.Forward(s, fields[0]), m.table.Forward(s, fields[1])), -1)
}

// clicks makes up a log in which users click on the items of their own genre. It has the users, the tags and the labels.
func clicks(count int, seed uint64) *dataset.Table {
	random := rand.New(rand.NewPCG(seed, 0))
	users, tags, labels := make([][]int64, count), make([][]int64, count), make([]float32, count)
	for i := range count {
		user, genre := random.IntN(200), random.IntN(2)
		names := make([]string, mostTags) // the empty ones are padding
		for j := range 1 + random.IntN(mostTags) {
			names[j] = fmt.Sprint("tag ", genre, "-", random.IntN(20))
		}
		users[i], tags[i] = must(dataset.HashIDs([]string{fmt.Sprint("user ", user)}, rows)), must(dataset.HashIDs(names, rows))
		if user%2 == genre {
			labels[i] = 1
		}
	}
	return must(dataset.NewTable([]any{users, tags, labels}, 128))
}

func main() {
	ctx, device := context.Background(), must(parallel.New(cpu.Devices(2), parallel.WithSharding(0)))
	defer device.Close()
	m, variables, err := nn.Build(ctx, device, 0, newModel)
	if err != nil {
		log.Panic(err)
	}
	must(train.Fit(ctx, train.Job{
		Data: clicks(4096, 1),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			return nn.BinaryCrossEntropy(s, m.logits(s, fields), fields[2])
		},
		Optimizer: must(train.NewAdagrad(ctx, variables)),
		Schedule:  train.Constant(0.2),
		Epochs:    3,
		Sparse:    true,
	}))
	accuracy := must(train.Evaluate(ctx, device, clicks(1024, 2), func(s *ops.Scope, fields []ops.Handle) ops.Handle {
		logits := m.logits(s, fields)
		return ops.Equal(s, ops.Less(s, ops.Scalar(s, logits, 0), logits), ops.Cast(s, fields[2], tensor.Bool))
	}))
	fmt.Printf("right about %.0f%% of unseen clicks\n", 100*accuracy)
}

func must[T any](result T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return result
}
