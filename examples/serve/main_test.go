package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http/httptest"
	"path/filepath"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

func TestRequestsSeeWholeModelsWhileTheyAreReloaded(t *testing.T) {
	path, image := filepath.Join(t.TempDir(), "weights"), bytes.Repeat([]byte{0, 90, 255, 7}, pixels/4)
	_, variables, err := nn.Build(t.Context(), cpu.New(0), 0, mlp)
	kit.OK(t, err)
	save := func(class int) {
		var bias [10]float32
		bias[class] = 100
		kit.Run(t, cpu.New(1), func(s *ops.Scope) { variables[7].Assign(s, ops.Const(s, bias)) })
		kit.OK(t, variable.SaveWeights(t.Context(), path, variables))
	}
	save(3)
	server := httptest.NewServer(kit.Must(newHandler(t.Context(), path)))
	defer server.Close()
	post := func(path string, body []byte) string {
		response := kit.Must(server.Client().Post(server.URL+path, "", bytes.NewReader(body)))
		defer func() { kit.OK(t, response.Body.Close()) }()
		return fmt.Sprintf("%d %s", response.StatusCode, kit.Must(io.ReadAll(response.Body)))
	}
	kit.Equal(t, post("/classify", image), "200 3\n")
	kit.Equal(t, post("/classify", image[1:])[:3], "400")

	var clients sync.WaitGroup
	for range 8 {
		clients.Go(func() {
			for range 10 {
				if answer := post("/classify", image); answer != "200 3\n" && answer != "200 5\n" {
					t.Error(answer)
				}
			}
		})
	}
	save(5)
	kit.Equal(t, post("/reload", nil), "200 ")
	kit.Equal(t, post("/classify", image), "200 5\n")
	clients.Wait()
}
