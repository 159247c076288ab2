// Serve answers concurrent HTTP requests with the MLP that `lockstep train --out FILE` saves.
//
// POST the 784 pixels of an image, as bytes, to /classify. POST to /reload to read the file again: each request sees
// all of the old weights or all of the new, and none waits.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"time"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

const pixels = 28 * 28

func main() {
	address := flag.String("listen", "127.0.0.1:8080", "`address` to listen on")
	if flag.Parse(); flag.NArg() != 1 {
		log.Fatal("usage: serve [-listen address] weights.safetensors")
	}
	handler, err := newHandler(context.Background(), flag.Arg(0))
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal((&http.Server{Addr: *address, Handler: handler, ReadTimeout: time.Minute}).ListenAndServe())
}

func mlp(b *nn.Builder) nn.Layer {
	return nn.Sequential{
		nn.NewDense(b, "fc1", pixels, 256), nn.ReLU(), nn.NewDense(b, "fc2", 256, 128), nn.ReLU(),
		nn.NewDense(b, "fc3", 128, 100), nn.ReLU(), nn.NewDense(b, "fc4", 100, 10),
	}
}

func newHandler(ctx context.Context, path string) (http.Handler, error) {
	device := cpu.New(0) // it computes on each request's own goroutine
	model, variables, err := nn.Build(ctx, device, 0, mlp)
	if err != nil {
		return nil, err
	}
	load := func(ctx context.Context) error {
		return variable.LoadWeights(ctx, path, variables, variable.WithOthersIgnored())
	}

	mux := http.NewServeMux()
	mux.HandleFunc("POST /classify", func(w http.ResponseWriter, r *http.Request) {
		image, err := io.ReadAll(io.LimitReader(r.Body, pixels+1))
		if err != nil || len(image) != pixels {
			http.Error(w, "send the 784 pixels of one image, a byte each", http.StatusBadRequest)
			return
		}
		class, err := ops.Eval(r.Context(), device, func(s *ops.Scope) ops.Handle {
			x := ops.Cast(s, ops.Const(s, [][]byte{image}), tensor.Float32)
			logits := model.Forward(s.In(ops.Inference), ops.Div(s, x, ops.Scalar(s, x, 255)))
			return ops.Reshape(s, ops.ArgMax(s, logits, 1))
		})
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		_, _ = fmt.Fprintln(w, class) // the client may have gone
	})
	mux.HandleFunc("POST /reload", func(w http.ResponseWriter, r *http.Request) {
		if err := load(r.Context()); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	})
	return mux, load(ctx)
}
