// Gonum fits a linear model with Gonum's matrices on four members, and uses nothing of lockstep but a collective.
package main

import (
	"context"
	"fmt"
	"log"
	"math/rand/v2"

	"gonum.org/v1/gonum/mat"

	"github.com/lockstep/lockstep/collective"
)

const members, rowsEach, features = 4, 250, 3

func main() {
	if err := collective.Run(context.Background(), members, fit); err != nil {
		log.Fatal(err)
	}
}

func fit(ctx context.Context, c *collective.Comm) error {
	x, y := ownExamples(c.Rank())
	weights, gradient := mat.NewVecDense(features, nil), mat.NewVecDense(features, nil)
	var miss mat.VecDense
	for range 100 {
		miss.MulVec(x, weights)
		miss.SubVec(&miss, y)
		gradient.MulVec(x.T(), &miss)
		// Every member gets the same bits, so their weights never drift apart.
		sum := gradient.RawVector().Data
		if err := collective.AllReduce(ctx, c, sum, sum, collective.Sum); err != nil {
			return err
		}
		weights.AddScaledVec(weights, -0.5/(members*rowsEach), gradient)
	}
	if c.Rank() == 0 {
		fmt.Printf("%.2f\n", weights.RawVector().Data)
	}
	return nil
}

func ownExamples(rank int) (*mat.Dense, *mat.VecDense) {
	random := rand.New(rand.NewPCG(1, uint64(rank)))
	x, y := mat.NewDense(rowsEach, features, nil), mat.NewVecDense(rowsEach, nil)
	x.Apply(func(int, int, float64) float64 { return random.NormFloat64() }, x)
	y.MulVec(x, mat.NewVecDense(features, []float64{2, -3, 0.5}))
	return x, y
}
