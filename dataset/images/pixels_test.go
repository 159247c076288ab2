package images_test

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"image"
	"image/color"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/cespare/xxhash/v2"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/images"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func fixture(name string) []byte { return kit.Must(os.ReadFile(filepath.Join("testdata", name))) }

// The fixtures come from bench/fixtures_images.py.
func TestPixelsAreThoseOfPillow(t *testing.T) {
	t.Parallel()
	for name, want := range kit.Must(dataset.ReadFile("testdata/pillow.npz", dataset.ReadNPZ)) {
		config, file, tolerance := images.Config{Uint8: true}, name, 0
		switch filepath.Ext(name) {
		case ".jpg":
			tolerance = 4 // decoders round differently
		case "":
			file, config.Transforms = "rgb.png", []images.Transform{images.Resize(want.Shape()[0], want.Shape()[1])}
		}
		got := kit.Must(load(t, config, fixture(file)))
		kit.Equal(t, got.Shape()[1:], want.Shape())
		for i, value := range got.Bytes() {
			if difference := int(value) - int(want.Bytes()[i]); max(difference, -difference) > tolerance {
				t.Errorf("%s: value %d is %d, and %d in Pillow", name, i, value, want.Bytes()[i])
				break
			}
		}
	}
	gray := images.Config{Gray: true, Uint8: true}
	kit.Equal(t, kit.Must(load(t, gray, fixture("rgba.png"))).Bytes(), kit.Must(load(t, gray, fixture("gray.png"))).Bytes())
}

func TestSixteenBitsKeepTheirHighByte(t *testing.T) {
	t.Parallel()
	bounds := image.Rect(0, 0, 1, 1)
	gray, opaque, transparent := image.NewGray16(bounds), image.NewRGBA64(bounds), image.NewNRGBA64(bounds)
	gray.Set(0, 0, color.Gray16{0x01ff})
	opaque.Set(0, 0, color.RGBA64{0x02ff, 0x03ff, 0x04ff, 0xffff})
	transparent.Set(0, 0, color.NRGBA64{0x05ff, 0x06ff, 0x07ff, 0})
	got := kit.Must(load(t, images.Config{Uint8: true}, pngOf(gray), pngOf(opaque), pngOf(transparent)))
	kit.Equal(t, got.Bytes(), []byte{1, 1, 1, 2, 3, 4, 5, 6, 7})
}

func TestLayoutsAndNormalization(t *testing.T) {
	t.Parallel()
	content := pngOf(&image.NRGBA{Pix: []byte{0, 255, 0, 255, 255, 255, 255, 255}, Stride: 8, Rect: image.Rect(0, 0, 2, 1)})
	for want, config := range map[string]images.Config{
		"[[[[0, 1, 0], [1, 1, 1]]]]":               {},
		"[[[[0, 255]], [[255, 255]], [[0, 255]]]]": {Uint8: true, ChannelsFirst: true},
		"[[[[150], [255]]]]":                       {Uint8: true, Gray: true},
		"[[[[-1, 2, -4], [1, 2, 4]]]]":             {Mean: []float64{0.5}, Deviation: []float64{0.5, 0.25, 0.125}},
	} {
		kit.Equal(t, fmt.Sprint(kit.Must(load(t, config, content))), want)
	}
}

// outcomes returns all that a transform makes of a counting image, in many epochs.
func outcomes(t *testing.T, height, width int, transform images.Transform) []string {
	folder := kit.Must(images.Open(t.Context(), tree(t, map[string][]byte{"a/1.png": counting(height, width)})))
	source := kit.Must(images.NewSource(folder, images.Config{Gray: true, Uint8: true, Transforms: []images.Transform{transform}}, 1))
	seen := map[string]bool{}
	for epoch := range 100 {
		batches, _, err := fieldsOf(source, dataset.Cursor{Epoch: epoch})
		kit.OK(t, err)
		seen[fmt.Sprintf("%d", batches[0][0].Bytes())] = true
	}
	return slices.Sorted(maps.Keys(seen))
}

func TestCropsAndFlips(t *testing.T) {
	t.Parallel()
	kit.Equal(t, outcomes(t, 2, 2, images.RandomHorizontalFlip()), []string{"[1 2 3 4]", "[2 1 4 3]"})
	kit.Equal(t, outcomes(t, 2, 2, images.RandomVerticalFlip()), []string{"[1 2 3 4]", "[3 4 1 2]"})
	kit.Equal(t, outcomes(t, 2, 4, images.CenterCrop(1, 1)), []string{"[3]"}) // halves round to even
	kit.Equal(t, outcomes(t, 1, 2, images.CenterCrop(1, 5)), []string{"[0 1 2 0 0]"})
	kit.Equal(t, outcomes(t, 1, 1, images.RandomCrop(2, 2, 1)), []string{"[0 0 0 1]", "[0 0 1 0]", "[0 1 0 0]", "[1 0 0 0]"})
	kit.Equal(t, outcomes(t, 1, 1, images.RandomCrop(1, 1, 2)), []string{"[0]", "[1]"})
	kit.Equal(t, outcomes(t, 1, 9, images.RandomResizedCrop(1, 1, 0.9)), []string{"[5]"}) // no such part fits
	kit.Equal(t, outcomes(t, 2, 2, images.RandomResizedCrop(2, 2, 1)), []string{"[1 2 3 4]"})
	kit.Equal(t, outcomes(t, 2, 2, images.RandomResizedCrop(1, 1, 0.1)), []string{"[1]", "[2]", "[3]", "[4]"})
	shorter := images.Config{Transforms: []images.Transform{images.ResizeShorter(4)}}
	kit.Equal(t, kit.Must(load(t, shorter, counting(3, 5))).Shape(), tensor.Shape{1, 4, 6, 3})
	kit.Equal(t, kit.Must(load(t, shorter, counting(11, 6))).Shape(), tensor.Shape{1, 7, 4, 3})
}

// Jobs resume and span architectures with these.
func TestTheBitsOfAugmentedImagesAreFixed(t *testing.T) {
	t.Parallel()
	files := map[string][]byte{} // no JPEG, since its rounding belongs to a release of Go
	for i := range 200 {
		files[fmt.Sprintf("a/%d.png", i)] = fixture("rgb.png")
	}
	source := kit.Must(images.NewSource(kit.Must(images.Open(t.Context(), tree(t, files))), images.Config{
		Transforms: []images.Transform{
			images.ResizeShorter(45), images.RandomResizedCrop(19, 23, 0.08), images.RandomCrop(17, 17, 2),
			images.RandomHorizontalFlip(), images.RandomVerticalFlip(),
		},
		Seed: 5, Mean: []float64{0.485, 0.456, 0.406}, Deviation: []float64{0.229, 0.224, 0.225},
	}, 200, dataset.WithShuffle(1)))
	batches, _, err := fieldsOf(source, dataset.Cursor{Epoch: 1})
	kit.OK(t, err)
	kit.Equal(t, fmt.Sprintf("%x", xxhash.Sum64(batches[0][0].Bytes())), "2970f7ffdf68277c")
}

// claiming returns a PNG whose header has another size than its data.
func claiming(height, width uint32) []byte {
	content := counting(1, 1)
	binary.BigEndian.PutUint32(content[16:], width)
	binary.BigEndian.PutUint32(content[20:], height)
	binary.BigEndian.PutUint32(content[29:], crc32.ChecksumIEEE(content[12:29]))
	return content
}

func TestABadImageIsNamed(t *testing.T) {
	t.Parallel()
	sound, photo := fixture("rgb.png"), fixture("420.jpg")
	for words, c := range map[string]struct {
		content []byte
		code    tensor.Code
	}{
		`begins with ""`:      {nil, tensor.DataLoss},
		"version https://git": {[]byte(kit.LFSPointer), tensor.DataLoss},
		"damaged":             {sound[:len(sound)/2], tensor.DataLoss},
		"truncated":           {photo[:len(photo)-20], tensor.DataLoss},
		"images.Resize":       {counting(18, 13), tensor.InvalidArgument},
		"more than the limit": {claiming(100_000, 100_000), tensor.ResourceExhausted},
	} {
		_, err := load(t, images.Config{}, sound, c.content)
		kit.Error(t, err, c.code, "1.png", words)
	}
	_, err := load(t, images.Config{Transforms: []images.Transform{images.ResizeShorter(1000)}}, counting(1, 1000))
	kit.Error(t, err, tensor.ResourceExhausted, "0.png", "1000000 wide")
}

func TestABadConfigIsRefused(t *testing.T) {
	t.Parallel()
	with := func(transform images.Transform) images.Config {
		return images.Config{Transforms: []images.Transform{transform}}
	}
	for words, config := range map[string]images.Config{
		"zero Transform":       with(images.Transform{}),
		"positive sizes":       with(images.ResizeShorter(0)),
		"pad an image by -1":   with(images.RandomCrop(1, 1, -1)),
		"too small for a crop": with(images.RandomCrop(5, 5, 1)),
		"at least NaN":         with(images.RandomResizedCrop(1, 1, math.NaN())),
		"cannot be normalized": {Uint8: true, Mean: []float64{0.5}},
		"1 channels":           {Gray: true, Mean: []float64{0.5, 0.5, 0.5}},
		"from 0 to 1":          {Mean: []float64{127.5}},
		"deviation 0":          {Deviation: []float64{0}},
	} {
		_, err := load(t, config, counting(2, 2))
		kit.Error(t, err, tensor.InvalidArgument, words)
	}
}

func FuzzImages(f *testing.F) {
	for _, name := range []string{"palette-alpha.png", "progressive.jpg", "cmyk.jpg", "orientation-6.jpg"} {
		f.Add(fixture(name))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		_, err := load(t, images.Config{Transforms: []images.Transform{images.CenterCrop(4, 4)}}, content)
		if code := tensor.CodeOf(err); err != nil && (code == tensor.Internal || code == tensor.Unknown) {
			t.Fatal(err)
		}
	})
}
