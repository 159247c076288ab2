package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/images"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/tensor"
)

// imageFlags say how the files of a folder become an input.
type imageFlags struct {
	size            string
	mean, deviation []float64
	augment         []string
}

var imageFlagNames = []string{"image-size", "image-mean", "image-std", "augment"}

// augmentations are the choices of --augment, for images of a height and a width. Each keeps that size.
var augmentations = map[string]func(height, width int) images.Transform{
	"flip":          func(_, _ int) images.Transform { return images.RandomHorizontalFlip() },
	"vertical-flip": func(_, _ int) images.Transform { return images.RandomVerticalFlip() },
	"crop": func(height, width int) images.Transform {
		return images.RandomCrop(height, width, min(height, width)/8)
	},
	resizedCrop: func(height, width int) images.Transform { return images.RandomResizedCrop(height, width, 0.08) },
}

const resizedCrop = "resized-crop"

func (f *imageFlags) addTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.size, "image-size", "", "`HEIGHTxWIDTH` to resize images to, for a model that takes any (default that of the first image)")
	flags.Float64SliceVar(&f.mean, "image-mean", nil, "`numbers` to subtract from the channels, which are from 0 to 1")
	flags.Float64SliceVar(&f.deviation, "image-std", nil, "`numbers` to then divide the channels by")
	flags.StringSliceVar(&f.augment, "augment", nil, "random `changes` to the training images, with commas between: "+oneOf(augmentations))
}

func (f *imageFlags) rules() []rule {
	height, width := f.heightAndWidth()
	return []rule{
		{"image-size", height > 0 && width > 0, "a height and a width such as 96x128, or one number for both"},
		{"augment", !slices.ContainsFunc(f.augment, func(name string) bool { return augmentations[name] == nil }), "some of " + oneOf(augmentations)},
	}
}

// heightAndWidth returns 0 for what is not a number.
func (f *imageFlags) heightAndWidth() (height, width int) {
	first, second, isPair := strings.Cut(strings.ToLower(f.size), "x")
	height, _ = strconv.Atoi(first)
	if !isPair {
		return height, height
	}
	width, _ = strconv.Atoi(second)
	return height, width
}

// choices returns those of the flags that a saved encoding takes the place of. Checkpoints hold the text.
func (f *imageFlags) choices() string {
	var given []string
	if f.size != "" {
		given = append(given, "--image-size", f.size)
	}
	if f.mean != nil {
		given = append(given, "--image-mean", fmt.Sprint(f.mean))
	}
	if f.deviation != nil {
		given = append(given, "--image-std", fmt.Sprint(f.deviation))
	}
	return strings.Join(given, " ")
}

// An imageEncoding is what a model needs to be given images as it was trained on them. It is saved with the model.
type imageEncoding struct {
	Classes   []string  `json:"classes"`
	Height    int       `json:"height"`
	Width     int       `json:"width"`
	Mean      []float64 `json:"mean,omitempty"`
	Deviation []float64 `json:"std,omitempty"`
}

func savedImageEncoding(text string) (e imageEncoding, _ error) {
	if err := json.Unmarshal([]byte(text), &e); err != nil {
		return e, fmt.Errorf("the model's metadata %q is damaged (%w); to make it anew, train with --relearn", imagesKey, err)
	}
	return e, nil
}

// An imageInput is what a model's input says of its images. A length is -1 if it is open.
type imageInput struct {
	config        images.Config
	height, width int
	hasChannels   bool
	dtype         tensor.DType
}

func imageInputOf(inputs []onnx.Value) (imageInput, error) {
	if len(inputs) != 1 {
		return imageInput{}, fmt.Errorf("the model has %d inputs, and images feed one; give the others in an .npz file instead", len(inputs))
	}
	in := imageInput{dtype: cmp.Or(inputs[0].DType, tensor.Float32), hasChannels: true}
	in.config.Uint8 = !in.dtype.IsFloat()
	isChannels := func(length int) bool { return length == 1 || length == 3 }
	switch shape := inputs[0].Shape; {
	case len(shape) == 3:
		in.height, in.width, in.config.Gray, in.hasChannels = shape[1], shape[2], true, false
	case len(shape) == 4 && isChannels(shape[1]):
		in.height, in.width, in.config.Gray, in.config.ChannelsFirst = shape[2], shape[3], shape[1] == 1, true
	case len(shape) == 4 && isChannels(shape[3]):
		in.height, in.width, in.config.Gray = shape[1], shape[2], shape[3] == 1
	default:
		return in, fmt.Errorf("the model's input %q is %v; for images it needs a height and a width, and may have 1 or 3 channels before or after those", inputs[0].Name, inputs[0])
	}
	return in, nil
}

// source gives batches that fit the input. The transforms must end at the encoding's size.
func (in imageInput) source(folder *images.Folder, e imageEncoding, seed uint64, transforms []images.Transform, batch int, options ...dataset.Option) (source, error) {
	config, form := in.config, inputForm{dtype: in.dtype}
	config.Seed, config.Mean, config.Deviation, config.Transforms = seed, e.Mean, e.Deviation, transforms
	if !in.hasChannels {
		form.shape = tensor.Shape{e.Height, e.Width}
	}
	decoded, err := images.NewSource(folder, config, batch, options...)
	if err != nil {
		return nil, err
	}
	return fitted{decoded, []inputForm{form}, folder.Len(), batch}, nil
}

func (t *trainer) imageExamples(ctx context.Context, data dataSet) (e examples, _ error) {
	input, err := imageInputOf(t.network.inputs)
	if err != nil {
		return e, err
	}
	folder, encoding, err := t.openImages(ctx, data, input)
	if err != nil {
		return e, err
	}
	transforms := t.transforms(encoding.Height, encoding.Width, data.isTraining())
	e.open = func(batch int, options ...dataset.Option) (source, error) {
		decoded, err := input.source(folder, encoding, t.seed, transforms, batch, options...)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", data.flag, inFlagTerms(err))
		}
		return decoded, nil
	}
	e.fingerprint = func() string { return fmt.Sprintf("%d image files with hash %s", folder.Len(), folder.Fingerprint()) }
	e.labels = labelRange{source: strconv.Quote(data.path), names: encoding.Classes, highest: float64(len(encoding.Classes) - 1)}
	return e, nil
}

// transforms resizes, and then augments. A resized crop does both, from all of the file's pixels.
func (t *trainer) transforms(height, width int, augments bool) []images.Transform {
	transforms := []images.Transform{images.Resize(height, width)}
	for _, name := range t.augment {
		switch {
		case !augments:
		case name == resizedCrop:
			transforms[0] = augmentations[name](height, width)
		default:
			transforms = append(transforms, augmentations[name](height, width))
		}
	}
	return transforms
}

// openImages lists a folder. Unless the model has an encoding, it makes one of that folder and the flags.
func (t *trainer) openImages(ctx context.Context, data dataSet, input imageInput) (folder *images.Folder, e imageEncoding, err error) {
	if saved := t.metadata[imagesKey]; saved != "" {
		e, err = savedImageEncoding(saved)
		if err != nil {
			return nil, e, err
		}
		folder, err = images.Open(ctx, data.path, images.WithClasses(e.Classes))
		if err != nil && data.isTraining() {
			err = fmt.Errorf("with the classes that the model was saved with, which --relearn would replace: %w", err)
		}
		return folder, e, err
	}
	folder, err = images.Open(ctx, data.path)
	if err != nil {
		return nil, e, err
	}
	e = imageEncoding{Classes: folder.Classes(), Mean: t.mean, Deviation: t.deviation}
	e.Height, e.Width, err = t.imageSize(folder, input)
	if err != nil || !data.isTraining() {
		return folder, e, err
	}
	text, err := json.Marshal(e)
	t.metadata[imagesKey] = string(text)
	return folder, e, err
}

// imageSize returns the model's, or else that of --image-size, or else that of the first image.
func (f *imageFlags) imageSize(folder *images.Folder, input imageInput) (height, width int, _ error) {
	height, width = f.heightAndWidth()
	if f.size != "" && (input.height > 0 && input.height != height || input.width > 0 && input.width != width) {
		return 0, 0, fmt.Errorf("--image-size is %s, but the model takes %dx%d; leave it out", f.size, input.height, input.width)
	}
	height, width = max(height, input.height), max(width, input.width)
	if height > 0 && width > 0 {
		return height, width, nil
	}
	first, err := images.NewSource(folder, images.Config{}, 1)
	if err != nil {
		return 0, 0, err
	}
	return cmp.Or(height, first.Shape()[0]), cmp.Or(width, first.Shape()[1]), nil
}
