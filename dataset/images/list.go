package images

import (
	"context"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

var (
	readable   = strings.Fields(".png .jpg .jpeg .jpe .jfif")
	unreadable = strings.Fields(`.apng .arw .avif .bmp .cr2 .cr3 .dcm .dng .exr .gif .heic .heif .j2k .jp2 .jxl .nef
		.pbm .pcx .pgm .pnm .ppm .psd .qoi .svg .tga .tif .tiff .webp`)

	trainingSplits = strings.Fields("train training")
	heldOutSplits  = strings.Fields("val valid validation dev eval test testing")
)

// contents returns the folders and the images in a folder, each sorted by name.
func contents(folder string) (folders []string, images []file, err error) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return nil, nil, cannotRead(err)
	}
	for _, entry := range entries {
		name := entry.Name()
		extension := strings.ToLower(filepath.Ext(name))
		isImage := slices.Contains(readable, extension) || slices.Contains(unreadable, extension)
		if isClutter(name) || entry.Type().IsRegular() && !isImage {
			continue
		}
		whole := filepath.Join(folder, name)
		info, err := os.Stat(whole)
		switch {
		case err != nil && entry.Type()&fs.ModeSymlink != 0:
			return nil, nil, tensor.Errorf(tensor.NotFound, "the link %q leads to nothing that can be read; mend or remove it", whole)
		case err != nil:
			return nil, nil, cannotRead(err)
		case info.IsDir():
			folders = append(folders, name)
		case slices.Contains(unreadable, extension):
			return nil, nil, tensor.Errorf(tensor.Unimplemented, "%q is in a format that cannot be read; convert it to PNG or JPEG, or move it away", whole)
		case isImage && !info.Mode().IsRegular():
			return nil, nil, invalid.Argument("%q is no regular file; move it away", whole)
		case isImage:
			images = append(images, file{name: name, size: info.Size()})
		}
	}
	return folders, images, nil
}

// isClutter reports whether a name is one that systems and tools leave behind.
func isClutter(name string) bool {
	return strings.HasPrefix(name, ".") || name == "__MACOSX" || name == "@eaDir"
}

// classFolders returns the names of the folders in root, if they can be classes.
func classFolders(root string) ([]string, error) {
	info, err := os.Stat(root)
	if err != nil {
		return nil, cannotRead(err)
	}
	if !info.IsDir() {
		return nil, invalid.Argument("%q is a file; name a folder that has a folder of images for each class", root)
	}
	classes, images, err := contents(root)
	switch {
	case err != nil:
		return nil, err
	case len(images) > 0:
		return nil, invalid.Argument("the image %q lies directly in %q, and so has no class; put each image in a folder that is named after its class, or open the folder above",
			images[0].name, root)
	case len(classes) == 0:
		return nil, invalid.Argument("%q has no folders; give it a folder of images for each class", root)
	}
	// A train is also a vehicle, so that name alone proves nothing among other classes.
	training := indexOfAny(classes, trainingSplits)
	if training >= 0 && (len(classes) == 1 || indexOfAny(classes, heldOutSplits) >= 0) {
		return nil, invalid.Argument("the folders in %q are parts of a data set, and not classes; open one of them, such as %q", root, filepath.Join(root, classes[training]))
	}
	return classes, nil
}

func indexOfAny(names, wanted []string) int {
	return slices.IndexFunc(names, func(name string) bool { return slices.Contains(wanted, strings.ToLower(name)) })
}

// listClass returns a class's images in ImageFolder's order: by the path of their folder, and then by name. It enters no folder
// twice, and none that holds the root, so links can make neither a loop nor a list of all classes.
func listClass(ctx context.Context, root, class string, label int64) ([]file, error) {
	seen := map[string]bool{}
	above, err := realPath(root)
	if err != nil {
		return nil, err
	}
	if class == "." { // the root itself is wanted
		above = filepath.Dir(above)
	}
	for ; !seen[above]; above = filepath.Dir(above) {
		seen[above] = true
	}
	byFolder := map[string][]file{}
	for queue := []string{class}; len(queue) > 0; queue = queue[1:] {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		folder := filepath.Join(root, filepath.FromSlash(queue[0]))
		resolved, err := realPath(folder)
		if err != nil {
			return nil, err
		}
		if seen[resolved] {
			continue
		}
		seen[resolved] = true
		folders, images, err := contents(folder)
		if err != nil {
			return nil, err
		}
		byFolder[queue[0]] = images
		for _, name := range folders {
			queue = append(queue, path.Join(queue[0], name))
		}
	}
	var files []file
	for _, folder := range slices.Sorted(maps.Keys(byFolder)) {
		for _, image := range byFolder[folder] {
			files = append(files, file{path.Join(folder, image.name), image.size, label})
		}
	}
	return files, nil
}

func realPath(folder string) (string, error) {
	resolved, err := filepath.Abs(folder)
	if err == nil {
		resolved, err = filepath.EvalSymlinks(resolved)
	}
	if err != nil {
		return "", cannotRead(err)
	}
	return resolved, nil
}

// cannotRead gives a code to an error of package os, and keeps the file's name in it harmless.
func cannotRead(err error) error {
	if failure, ok := err.(*fs.PathError); ok { //nolint:errorlint // package os wraps none
		failure.Path = plaintext.Of(failure.Path)
	}
	return tensorfile.Unreadable(err)
}
