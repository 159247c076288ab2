package images_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/images"
)

func must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}

func Example() {
	ctx := context.Background()
	folder := must(images.Open(ctx, "pets/train"))
	config := images.Config{
		Transforms: []images.Transform{images.RandomResizedCrop(224, 224, 0.08), images.RandomHorizontalFlip()},
		Mean:       []float64{0.485, 0.456, 0.406},
		Deviation:  []float64{0.229, 0.224, 0.225},
	}
	training := must(images.NewSource(folder, config, 64, dataset.WithShuffle(0)))

	heldOut := must(images.Open(ctx, "pets/val", images.WithClasses(folder.Classes())))
	config.Transforms = []images.Transform{images.ResizeShorter(256), images.CenterCrop(224, 224)}
	validation := must(images.NewSource(heldOut, config, 64))
	fmt.Println(folder.Classes(), training.Shape(), validation.Len())
}
