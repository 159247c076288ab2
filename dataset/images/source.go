package images

import (
	"context"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Config says how files become tensors. The zero Config gives float32 RGB values from 0 to 1, as [height, width, 3], at the
// files' own size.
type Config struct {
	// Transforms are applied in order. After them all images must have one size.
	Transforms []Transform
	// Seed keys the random transforms, together with the epoch and the example. See [dataset.WithMap].
	Seed uint64

	// Gray gives one channel in place of three.
	Gray bool
	// ChannelsFirst gives [channels, height, width], as models from PyTorch take it.
	ChannelsFirst bool
	// Uint8 gives the values from 0 to 255 as they are. It cannot be normalized.
	Uint8 bool
	// Mean is subtracted from the values between 0 and 1, which are then divided by Deviation. Each has a number for every
	// channel, one for all, or none.
	Mean, Deviation []float64
}

// A Source is a [dataset.Source] whose fields are images and their labels, which are int64. It is safe for concurrent use.
type Source struct {
	folder     *Folder
	transforms []Transform
	encoder    *encoder
	size       size           // of each image, after the transforms
	table      *dataset.Table // of the examples' numbers, which load maps
}

// NewSource batches the images of a folder. It takes the options of a [dataset.Table]: [dataset.WithShuffle] shuffles all the
// images, and under [dataset.WithPartition] a process decodes only its own. A function of [dataset.WithMap] gets the finished image, as
// a *tensor.Tensor, and its label.
//
// Alpha is dropped, 16 bits are cut to 8, and a JPEG is first turned as its EXIF orientation says.
func NewSource(folder *Folder, config Config, batchSize int, options ...dataset.Option) (*Source, error) {
	if folder == nil || folder.Len() == 0 {
		return nil, invalid.Argument("a source needs a folder from images.Open")
	}
	for i, transform := range config.Transforms {
		if err := transform.check(); err != nil {
			return nil, fmt.Errorf("transform %d: %w", i, err)
		}
	}
	encoder, err := newEncoder(config)
	if err != nil {
		return nil, err
	}
	s := &Source{folder: folder, transforms: slices.Clone(config.Transforms), encoder: encoder}
	numbers := make([]int64, folder.Len())
	for i := range numbers {
		numbers[i] = int64(i)
	}
	s.table, err = dataset.NewTable([]any{numbers}, batchSize, append([]dataset.Option{dataset.WithMap(config.Seed, s.load)}, options...)...)
	if err != nil {
		return nil, err
	}
	first, err := new(workspace).read(folder.Path(0), folder.files[0].size)
	if err == nil {
		s.size, err = sizeAfter(s.transforms, first.upright())
	}
	if err != nil {
		return nil, fmt.Errorf("%q: %w", folder.Path(0), err)
	}
	return s, nil
}

// Len returns the number of images.
func (s *Source) Len() int { return s.table.Len() }

// Batches returns the number of batches in an epoch.
func (s *Source) Batches() int { return s.table.Batches() }

// Shape returns that of one image of a batch. Where the transforms leave the size open, it is that of the folder's first image.
func (s *Source) Shape() tensor.Shape { return s.encoder.shape(s.size) }

// Epoch implements [dataset.Source]. It refuses a cursor from a folder with another [Folder.Fingerprint].
func (s *Source) Epoch(ctx context.Context, from dataset.Cursor) iter.Seq2[dataset.Batch, error] {
	return func(yield func(dataset.Batch, error) bool) {
		if s == nil || s.table == nil {
			yield(dataset.Batch{}, invalid.Argument("an epoch needs a source from images.NewSource"))
			return
		}
		if from.Bookmark != nil && string(from.Bookmark) != s.folder.fingerprint {
			yield(dataset.Batch{}, tensor.Errorf(tensor.FailedPrecondition,
				"the cursor is in another list of images than %q has now; resume with the files that it was made on", s.folder.root))
			return
		}
		place, bookmark := from, []byte(s.folder.fingerprint)
		place.Bookmark = nil
		for batch, err := range s.table.Epoch(ctx, place) {
			if err == nil {
				batch.Next.Bookmark = bookmark
			}
			if !yield(batch, err) {
				return
			}
		}
	}
}

// A workspace is the memory for loading one image, which later ones reuse.
type workspace struct {
	content        []byte
	current, spare picture
	chroma         [2][]byte
	taps           taps
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

// next returns the current picture, and makes another of the given size the current one. Its pixels are arbitrary.
func (w *workspace) next(to size) (source, target picture) {
	w.current, w.spare = w.spare, w.current
	w.current.reset(to, w.spare.channels)
	return w.spare, w.current
}

// load is the table's map.
func (s *Source) load(_ context.Context, random *rand.Rand, values []any) ([]any, error) {
	number, err := tensor.View[int64](values[0].(*tensor.Tensor))
	if err != nil {
		return nil, err
	}
	path, file := s.folder.Path(int(number[0])), s.folder.files[number[0]]
	image, err := s.image(path, file.size, random)
	if err != nil {
		return nil, fmt.Errorf("%q: %w", path, err)
	}
	return []any{image, file.label}, nil
}

func (s *Source) image(path string, bytes int64, random *rand.Rand) (*tensor.Tensor, error) {
	w := workspaces.Get().(*workspace)
	defer workspaces.Put(w)
	h, err := w.read(path, bytes)
	if err != nil {
		return nil, err
	}
	final, err := sizeAfter(s.transforms, h.upright())
	if err != nil {
		return nil, err
	}
	if final != s.size {
		return nil, invalid.Argument("the image comes to %v, but %q to %v; resize or crop all to one size, as images.Resize does", final, s.folder.Path(0), s.size)
	}
	if err := w.decode(h, s.encoder.channels); err != nil {
		return nil, err
	}
	for _, transform := range s.transforms {
		transform.apply(w, random)
	}
	return s.encoder.encode(w.current)
}
