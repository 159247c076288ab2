package main

import (
	"context"
	"errors"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/images"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/tensor"
)

// readImages prepares a folder's images as the model's validation did.
func (f *runFlags) readImages(ctx context.Context, m *onnx.Model) (a arrays, l legend, _ error) {
	input, err := imageInputOf(m.Inputs())
	if err != nil {
		return a, l, err
	}
	saved := m.Metadata()[imagesKey]
	if saved == "" {
		return a, l, errors.New("the model was not saved with the size and the scale of its images; train it on a folder of images, or give them as arrays")
	}
	encoding, err := savedImageEncoding(saved)
	if err != nil {
		return a, l, err
	}
	folder, err := images.Open(ctx, f.data, images.WithoutClasses())
	if err != nil {
		return a, l, err
	}
	source, err := input.source(folder, encoding, 0, []images.Transform{images.Resize(encoding.Height, encoding.Width)}, folder.Len())
	if err != nil {
		return a, l, err
	}
	a = arrays{path: f.data, byName: map[string]*tensor.Tensor{}}
	for all, err := range source.Epoch(ctx, dataset.Cursor{}) {
		if err != nil {
			return a, l, err
		}
		a.byName[m.Inputs()[0].Name] = all.Fields[0]
	}
	l.classes = encoding.Classes
	for i := range folder.Len() {
		l.files = append(l.files, folder.Path(i))
	}
	return a, l, nil
}
