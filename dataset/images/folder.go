// Package images reads folders of PNG and JPEG images that have a folder for each class.
//
// [Open] lists the files, and [NewSource] decodes, transforms and batches them. The same files and seeds give the same bits on
// every architecture, on any number of replicas and processes, and after a resume.
package images

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
)

// A Folder is a list of image files and their classes. It never changes, holds no file open, and is safe for concurrent use.
type Folder struct {
	root        string
	classes     []string
	files       []file
	fingerprint string
}

type file struct {
	name  string // below the root, with slashes
	size  int64
	label int64
}

// An Option configures [Open].
type Option func(*opening)

type opening struct {
	classes             []string
	numbered, unlabeled bool
}

// WithClasses numbers the classes by their place in a list, such as the training folder's [Folder.Classes]. The folder may then
// lack some of them, but have no others.
func WithClasses(names []string) Option {
	return func(o *opening) { o.classes, o.numbered = slices.Clone(names), true }
}

// WithoutClasses lists all the images in and below the folder, for predictions. Each has the label -100, which is nn.IgnoredLabel.
func WithoutClasses() Option { return func(o *opening) { o.unlabeled = true } }

const ignoredLabel = -100

// Open lists the images below root, without reading them. Each folder in root is a class, and has its images at any depth. Classes
// are numbered from 0 in the order of their names' bytes, as torchvision's ImageFolder numbers them.
//
// Symbolic links are followed. Hidden files and folders, and files that are no images, are left out. An image in another format than
// PNG or JPEG is an error, and so is one that is in no class's folder, and a class without images.
func Open(ctx context.Context, root string, options ...Option) (*Folder, error) {
	if ctx == nil {
		return nil, invalid.Argument("listing %q needs a context", root)
	}
	var o opening
	option.Apply(&o, options)
	switch {
	case o.unlabeled && o.numbered:
		return nil, invalid.Argument("%q is opened both with classes and without; choose one", root)
	case o.unlabeled:
		return openUnlabeled(ctx, root)
	}
	found, err := classFolders(root)
	if err != nil {
		return nil, err
	}
	f := &Folder{root: root, classes: found}
	if o.numbered {
		f.classes = o.classes
	}
	labels := make(map[string]int64, len(f.classes))
	for label, class := range f.classes {
		if _, twice := labels[class]; twice {
			return nil, invalid.Argument("the class %q is named twice; give each once", class)
		}
		labels[class] = int64(label)
	}
	for _, class := range found {
		label, known := labels[class]
		if !known {
			return nil, invalid.Argument("%q has the class %q, which is not among the %d that were given, such as %q; rename its folder or move it away",
				root, class, len(f.classes), f.classes[:min(len(f.classes), 5)])
		}
		files, err := listClass(ctx, root, class, label)
		if err != nil {
			return nil, err
		}
		if len(files) == 0 && !o.numbered {
			return nil, invalid.Argument("the class folder %q has no PNG or JPEG images; add some, or move it away", filepath.Join(root, class))
		}
		f.files = append(f.files, files...)
	}
	if len(f.files) == 0 {
		return nil, invalid.Argument("the folders in %q have no PNG or JPEG images; name a folder that has some", root)
	}
	f.fingerprint = fingerprintOf(f.files)
	return f, nil
}

func openUnlabeled(ctx context.Context, root string) (*Folder, error) {
	files, err := listClass(ctx, root, ".", ignoredLabel)
	if err != nil {
		return nil, err
	}
	if len(files) == 0 {
		return nil, invalid.Argument("%q has no PNG or JPEG images; name a folder that has some", root)
	}
	return &Folder{root: root, files: files, fingerprint: fingerprintOf(files)}, nil
}

// fingerprintOf is held by cursors, so it never changes.
func fingerprintOf(files []file) string {
	digest := xxhash.New()
	for _, file := range files {
		_, _ = fmt.Fprintf(digest, "%s\x00%d %d\n", file.name, file.size, file.label) // a hash takes all
	}
	return fmt.Sprintf("%016x", digest.Sum64())
}

// Len returns the number of images.
func (f *Folder) Len() int { return len(f.files) }

// Classes returns the name of each label.
func (f *Folder) Classes() []string { return slices.Clone(f.classes) }

// Path returns the file of an example, counted from 0 in the unshuffled order. It returns "" if there is no such example.
func (f *Folder) Path(example int) string {
	if example < 0 || example >= len(f.files) {
		return ""
	}
	return filepath.Join(f.root, filepath.FromSlash(f.files[example].name))
}

// Fingerprint returns a hash of the images' names, sizes in bytes and labels. It stays the same if the folder is moved or copied.
func (f *Folder) Fingerprint() string { return f.fingerprint }
