package images

import (
	"math"
	"math/rand/v2"

	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A Transform is one step from a decoded image to the one in a batch. [NewSource] reports arguments that make no sense.
type Transform struct {
	err   error
	size  func(from size) (size, error) // nil if it keeps the size
	apply func(w *workspace, random *rand.Rand)
}

func (t Transform) check() error {
	if t.err == nil && t.apply == nil {
		return invalid.Argument("it is the zero Transform; make one with a function such as images.Resize")
	}
	return t.err
}

// sizeAfter returns the size to which transforms bring an image. If it succeeds, they can be applied to that image.
func sizeAfter(transforms []Transform, s size) (_ size, err error) {
	for _, t := range transforms {
		if t.size == nil {
			continue
		}
		s, err = t.size(s)
		if err == nil {
			err = s.check()
		}
		if err != nil {
			return size{}, err
		}
	}
	return s, nil
}

// toSize returns a transform whose results all have one size.
func toSize(to size, apply func(*workspace, *rand.Rand)) Transform {
	t := Transform{err: to.check(), size: func(size) (size, error) { return to, nil }, apply: apply}
	if to.height < 1 || to.width < 1 {
		t.err = invalid.Argument("an image cannot be %v; give positive sizes", to)
	}
	return t
}

// Resize scales an image to a size, whatever its proportions. It is bilinear and antialiased, and gives the pixels that Pillow does.
func Resize(height, width int) Transform {
	to := size{height, width}
	return toSize(to, func(w *workspace, _ *rand.Rand) { w.resize(to) })
}

// ResizeShorter is [Resize] to a length of the shorter side, which keeps the proportions. A crop usually follows.
func ResizeShorter(length int) Transform {
	scaled := func(from size) size {
		longer := int(min(int64(length)*int64(max(from.height, from.width))/int64(min(from.height, from.width)), math.MaxInt32))
		if from.height < from.width {
			return size{length, longer}
		}
		return size{longer, length}
	}
	t := toSize(size{length, length}, func(w *workspace, _ *rand.Rand) { w.resize(scaled(w.current.size)) })
	t.size = func(from size) (size, error) { return scaled(from), nil }
	return t
}

// CenterCrop keeps the middle of an image. A smaller image gets a black border.
func CenterCrop(height, width int) Transform {
	to := size{height, width}
	return toSize(to, func(w *workspace, _ *rand.Rand) {
		w.crop(margin(w.current.height-height), margin(w.current.width-width), to)
	})
}

// margin halves what a crop leaves over, and rounds as torchvision does.
func margin(excess int) int {
	if excess < 0 {
		return excess / 2
	}
	return int(math.RoundToEven(float64(excess) / 2))
}

// RandomCrop gives an image a black border of so many pixels on each side, and keeps a random part of the given size.
func RandomCrop(height, width, padding int) Transform {
	to := size{height, width}
	t := toSize(to, func(w *workspace, random *rand.Rand) {
		top := random.IntN(w.current.height+2*padding-height+1) - padding
		left := random.IntN(w.current.width+2*padding-width+1) - padding
		w.crop(top, left, to)
	})
	t.size = func(from size) (size, error) {
		if from.height+2*padding < height || from.width+2*padding < width {
			return size{}, invalid.Argument("the image is %v, which with a padding of %d is too small for a crop that is %v; resize it first", from, padding, to)
		}
		return to, nil
	}
	if padding < 0 || padding > maxPixels {
		t.err = invalid.Argument("cannot pad an image by %d pixels; choose from 0 to %d", padding, maxPixels)
	}
	return t
}

// RandomResizedCrop takes a random part of an image, and resizes it. The part has from minArea to all of the image's area, and
// proportions between 3:4 and 4:3. The usual minArea for ImageNet is 0.08.
func RandomResizedCrop(height, width int, minArea float64) Transform {
	to := size{height, width}
	t := toSize(to, func(w *workspace, random *rand.Rand) {
		w.crop(randomPart(w.current.size, minArea, random))
		w.resize(to)
	})
	isShare := minArea > 0 && minArea <= 1
	if !isShare {
		t.err = invalid.Argument("a crop cannot have at least %v of an image's area; give a share above 0 and up to 1", minArea)
	}
	return t
}

// randomPart draws rectangles until one fits. If none does, it takes the largest middle that has allowed proportions.
func randomPart(whole size, minArea float64, random *rand.Rand) (top, left int, part size) {
	const attempts, maxRatio = 10, 4.0 / 3
	for range attempts {
		area := whole.pixels() * (minArea + float64((1-minArea)*random.Float64()))
		ratio := elementary.Pow(maxRatio, float64(2*random.Float64())-1)
		part = size{int(math.Round(math.Sqrt(area / ratio))), int(math.Round(math.Sqrt(area * ratio)))}
		if part.height > 0 && part.height <= whole.height && part.width > 0 && part.width <= whole.width {
			return random.IntN(whole.height - part.height + 1), random.IntN(whole.width - part.width + 1), part
		}
	}
	longest := int(math.Round(float64(min(whole.height, whole.width)) * maxRatio))
	part = size{min(whole.height, longest), min(whole.width, longest)}
	return (whole.height - part.height) / 2, (whole.width - part.width) / 2, part
}

// RandomHorizontalFlip exchanges left and right in half of the images.
func RandomHorizontalFlip() Transform { return halfOfTheTime((*workspace).flipHorizontally) }

// RandomVerticalFlip exchanges top and bottom in half of the images.
func RandomVerticalFlip() Transform { return halfOfTheTime((*workspace).flipVertically) }

func halfOfTheTime(apply func(*workspace)) Transform {
	return Transform{apply: func(w *workspace, random *rand.Rand) {
		if random.IntN(2) == 1 {
			apply(w)
		}
	}}
}
