package tabular_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func write(t testing.TB, folder, name, content string) string {
	t.Helper()
	path := filepath.Join(folder, name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func open(t testing.TB, content string, options ...tabular.Option) (*tabular.Files, error) {
	t.Helper()
	return tabular.OpenCSV([]string{write(t, t.TempDir(), "data.csv", content)}, options...)
}

// load returns the fields of a file as text.
func load(t *testing.T, content string, options []tabular.Option, fields ...tabular.Field) (string, error) {
	t.Helper()
	files, err := open(t, content, options...)
	if err != nil {
		return "", err
	}
	_, tensors, err := tabular.Load(t.Context(), files, fields...)
	return show(tensors), err
}

func show(tensors []any) string {
	var shown []string
	for _, field := range tensors {
		t := field.(*tensor.Tensor)
		var values any = floats(t)
		if t.DType() == tensor.Int64 {
			values = must(tensor.Values[int64](t))
		}
		shown = append(shown, fmt.Sprint([]int(t.Shape()), values))
	}
	return strings.Join(shown, "; ")
}

func floats(t *tensor.Tensor) []float64 {
	values := make([]float64, t.Len())
	kernel.Convert(tensor.Float64, memory.Bytes(values), t.DType(), t.Bytes())
	return values
}

func wantError(t *testing.T, err error, code tensor.Code, text string) {
	t.Helper()
	if !errors.Is(err, code) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v with: %s", err, code, text)
	}
}
