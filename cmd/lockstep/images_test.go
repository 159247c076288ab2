package main

import (
	"bytes"
	"fmt"
	"image"
	"image/color"
	"image/draw"
	"image/png"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

func writePNG(t *testing.T, path string, picture image.Image) {
	var file bytes.Buffer
	kit.OK(t, png.Encode(&file, picture))
	kit.OK(t, os.MkdirAll(filepath.Dir(path), 0o777))
	kit.OK(t, os.WriteFile(path, file.Bytes(), 0o600))
}

// colourFolder has five images of 8 x 12 in each class, whose channel is the brightest. It also returns them with their channels first.
func colourFolder(t *testing.T, classes ...string) (folder string, pixels, labels *tensor.Tensor) {
	folder, random := t.TempDir(), rand.New(rand.NewPCG(1, 2))
	var all [][3][8][12]uint8
	var numbers []int
	for _, class := range classes {
		channel := slices.Index([]string{"blue", "green", "red"}, class)
		for i := range 5 {
			picture, planes := image.NewNRGBA(image.Rect(0, 0, 12, 8)), [3][8][12]uint8{}
			for place := range 8 * 12 {
				y, x := place/12, place%12
				for c := range planes {
					planes[c][y][x] = uint8(random.IntN(100))
				}
				planes[(5-channel)%3][y][x] += 150
				picture.Set(x, y, color.NRGBA{planes[0][y][x], planes[1][y][x], planes[2][y][x], 255})
			}
			writePNG(t, filepath.Join(folder, class, fmt.Sprint(i, ".png")), picture)
			all, numbers = append(all, planes), append(numbers, channel)
		}
	}
	return folder, kit.Must(tensor.From(all)), kit.Must(tensor.From(numbers))
}

// colourModel classifies images of a shape by the means of their channels.
func colourModel(t *testing.T, dtype tensor.DType, shape ...int) string {
	head, variables, err := nn.Build(t.Context(), cpu.New(0), 1, func(b *nn.Builder) nn.Layer { return nn.NewDense(b, "head", 3, 3) })
	kit.OK(t, err)
	path := filepath.Join(t.TempDir(), "model.onnx")
	kit.OK(t, onnx.Export(t.Context(), path, onnx.Program{
		Forward: func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			axes := map[bool][]int{true: {2, 3}, false: {1, 2}}[shape[0] == 3]
			return []ops.Handle{head.Forward(s, ops.Mean(s, ops.Cast(s, in[0], tensor.Float32), axes...))}
		},
		Variables: variables, Inputs: []onnx.Value{{Name: "x", DType: dtype, Shape: append(tensor.Shape{-1}, shape...)}}, Outputs: []string{"y"},
	}))
	return path
}

func TestAFolderOfImagesTrainsAsItsArraysDo(t *testing.T) {
	folder, pixels, labels := colourFolder(t, "blue", "green", "red")
	kit.OK(t, os.WriteFile(filepath.Join(folder, "a list.csv"), nil, 0o600))
	job := []string{"--model", colourModel(t, tensor.Uint8, 3, 8, 12), "--steps", "4", "--batch", "7", "--replicas", "3", "--lr", "1e-4"}
	kit.Equal(t, weightsAfter(t, job, "--data", folder), weightsAfter(t, job, "--data", dataFile(t, named{"x": pixels, "label": labels})))
}

func TestAugmentedImagesResumeAndTheirClassesAreSaved(t *testing.T) {
	folder, _, _ := colourFolder(t, "blue", "green", "red")
	reds, _, _ := colourFolder(t, "red")
	out, checkpoints := filepath.Join(t.TempDir(), "trained.onnx"), t.TempDir()
	plain := []string{"--model", colourModel(t, tensor.Float64, 16, 16, 3), "--data", folder, "--validation", reds, "--steps", "12", "--batch", "4", "--image-mean", "0.4", "--image-std", "0.2,0.3,0.2"}
	job := append(slices.Clone(plain), "--augment", "crop,flip,resized-crop")
	want := trained(t, job, "--out", out)
	if *want.TestAccuracy != 1 || want.WeightsSHA256 == trained(t, plain).WeightsSHA256 {
		t.Errorf("got %+v, which is wrong or not augmented", want)
	}
	trained(t, job, "--checkpoint", checkpoints, "--steps", "5")
	kit.Equal(t, trained(t, job, "--checkpoint", checkpoints), want)
	kit.Equal(t, kit.Must(variable.ReadMetadata(checkpoints))[imagesKey], `{"classes":["blue","green","red"],"height":16,"width":16,"mean":[0.4],"std":[0.2,0.3,0.2]}`)
	kit.Equal(t, trained(t, nil, "--model", out, "--validation", reds, "--steps", "0", "--batch", "4").TestLoss, want.TestLoss)
}

func TestTheBuiltInModelsTakeImagesOfAnySizeAsGray(t *testing.T) {
	folder := t.TempDir()
	var pixels [2][imageSide][imageSide]uint8
	for class := range pixels {
		shade := uint8(60 + 100*class)
		picture := image.NewRGBA(image.Rect(0, 0, 50+class, 9))
		draw.Draw(picture, picture.Rect, image.NewUniform(color.Gray{shade}), image.Point{}, draw.Src)
		writePNG(t, filepath.Join(folder, fmt.Sprint(class), "only.png"), picture)
		for y := range pixels[class] {
			pixels[class][y] = [imageSide]uint8(bytes.Repeat([]byte{shade}, imageSide))
		}
	}
	arrays := dataFile(t, named{"image": kit.Must(tensor.From(pixels)), "label": kit.Must(tensor.From([]int{0, 1}))})
	kit.Equal(t, weightsAfter(t, nil, "--data", folder, "--steps", "2"), weightsAfter(t, nil, "--data", arrays, "--steps", "2"))
}

func TestImagesThatDoNotFitAreExplained(t *testing.T) {
	folder, _, _ := colourFolder(t, "blue", "green", "red")
	four, _, _ := colourFolder(t, "blue", "green", "red", "white")
	damaged, _, _ := colourFolder(t, "blue")
	kit.OK(t, os.WriteFile(filepath.Join(damaged, "blue", "3.png"), []byte("\x89PNG"), 0o600))
	job := []string{"train", "--model", colourModel(t, tensor.Float32, 3, 8, 8), "--data", folder, "--steps", "1"}
	for words, args := range map[string][]string{
		"the model takes 8x8":    {"--image-size", "9"},
		"such as 96x128":         {"--image-size", "9x"},
		"some of crop":           {"--augment", "blur"},
		"has the 4 classes":      {"--data", four},
		`"white"`:                {"--validation", four},
		"3.png":                  {"--data", damaged},
		"1 or 3 channels":        {"--model", modelFile(t)},
		"the model has 4 inputs": {"--model", shopModel(t)},
	} {
		fails(t, slices.Concat(job, args), words)
	}
}
