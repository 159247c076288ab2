package images_test

import (
	"bytes"
	"context"
	"fmt"
	"image"
	"image/jpeg"
	"image/png"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/images"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// tree returns a new folder with the files.
func tree(t testing.TB, files map[string][]byte) string {
	root := t.TempDir()
	for name, content := range files {
		kit.OK(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o700))
		kit.OK(t, os.WriteFile(filepath.Join(root, name), content, 0o600))
	}
	return root
}

func pngOf(m image.Image) []byte {
	var content bytes.Buffer
	kit.Must(0, png.Encode(&content, m))
	return content.Bytes()
}

// counting returns a gray PNG whose pixels are 1, 2, 3 and so on.
func counting(height, width int) []byte {
	m := image.NewGray(image.Rect(0, 0, width, height))
	for i := range m.Pix {
		m.Pix[i] = uint8(i + 1)
	}
	return pngOf(m)
}

// photos returns a folder of square JPEG files in ten classes. They have as much detail as photographs of their size.
func photos(t testing.TB, count, side int) *images.Folder {
	files, random := map[string][]byte{}, rand.New(rand.NewPCG(1, 2))
	for i := range count {
		m := image.NewRGBA(image.Rect(0, 0, side, side))
		for j := range m.Pix {
			m.Pix[j] = uint8((i+j/4%side*(1+j%4)+j/4/side*3)%200 + random.IntN(56))
		}
		var content bytes.Buffer
		kit.OK(t, jpeg.Encode(&content, m, &jpeg.Options{Quality: 90}))
		files[fmt.Sprintf("%d/%d.jpg", i%10, i)] = content.Bytes()
	}
	return kit.Must(images.Open(t.Context(), tree(t, files)))
}

// fieldsOf returns copies of the fields of each batch.
func fieldsOf(source dataset.Source, from dataset.Cursor) (batches [][]*tensor.Tensor, cursors []dataset.Cursor, _ error) {
	for b, err := range source.Epoch(context.Background(), from) {
		if err != nil {
			return nil, nil, err
		}
		batches, cursors = append(batches, []*tensor.Tensor{b.Fields[0].Clone(), b.Fields[1].Clone()}), append(cursors, b.Next)
	}
	return batches, cursors, nil
}

// load returns one batch of the files' images.
func load(t *testing.T, config images.Config, contents ...[]byte) (*tensor.Tensor, error) {
	files := map[string][]byte{}
	for i, content := range contents {
		files[fmt.Sprintf("class/%d.png", i)] = content
	}
	source, err := images.NewSource(kit.Must(images.Open(t.Context(), tree(t, files))), config, len(contents))
	if err != nil {
		return nil, err
	}
	batches, _, err := fieldsOf(source, dataset.Cursor{})
	if err != nil {
		return nil, err
	}
	kit.Equal(t, source.Shape(), batches[0][0].Shape()[1:])
	return batches[0][0], nil
}
