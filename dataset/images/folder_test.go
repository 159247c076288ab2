package images_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/images"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// treeOf returns a new folder with an image under each of the names.
func treeOf(t *testing.T, names string) string {
	files := map[string][]byte{}
	for name := range strings.FieldsSeq(names) {
		files[name] = counting(1, 1)
	}
	return tree(t, files)
}

func labelsOf(t *testing.T, folder *images.Folder) []int64 {
	batches, _, err := fieldsOf(kit.Must(images.NewSource(folder, images.Config{}, folder.Len())), dataset.Cursor{})
	kit.OK(t, err)
	return kit.Must(tensor.View[int64](batches[0][1]))
}

func TestAFolderIsListedInImageFoldersOrder(t *testing.T) {
	t.Parallel()
	above := treeOf(t, `root/ant/z.PNG root/ant/b/1.jpeg root/ant/b/c/1.png root/ant/b-c/1.png root/ant/10.png root/ant/9.JPG
		root/Bee/1.png root/train/1.png elsewhere/1.png root/README.md root/.DS_Store root/ant/._z.PNG root/ant/Thumbs.db
		root/__MACOSX/ant/1.png root/.ipynb_checkpoints/1.png root/ant/.cache/1.gif`)
	root := filepath.Join(above, "root")
	for link, target := range map[string]string{
		"linked": "../elsewhere", "Bee/2.png": "1.png", "Bee/self": ".", "Bee/root": "..", "Bee/above": "../..", "ant/b/c/back": "..",
	} {
		kit.OK(t, os.Symlink(target, filepath.Join(root, link)))
	}
	folder := kit.Must(images.Open(t.Context(), root))
	var names []string
	for i := range folder.Len() {
		names = append(names, filepath.ToSlash(kit.Must(filepath.Rel(root, folder.Path(i)))))
	}
	kit.Equal(t, names, strings.Fields("Bee/1.png Bee/2.png ant/10.png ant/9.JPG ant/z.PNG ant/b/1.jpeg ant/b-c/1.png ant/b/c/1.png linked/1.png train/1.png"))
	kit.Equal(t, folder.Classes(), []string{"Bee", "ant", "linked", "train"})
	kit.Equal(t, labelsOf(t, folder), []int64{0, 0, 1, 1, 1, 1, 1, 1, 2, 3})

	kit.OK(t, os.Symlink("gone", filepath.Join(root, "Bee/3.png")))
	_, err := images.Open(t.Context(), root)
	kit.Error(t, err, tensor.NotFound, "3.png", "link")
}

func TestAFolderTakesTheNumbersOfAnother(t *testing.T) {
	t.Parallel()
	root := treeOf(t, "a/1.png c/1.png empty/notes.txt")
	folder := kit.Must(images.Open(t.Context(), root, images.WithClasses([]string{"c", "b", "a", "empty"})))
	kit.Equal(t, labelsOf(t, folder), []int64{2, 0})
	_, err := images.Open(t.Context(), root, images.WithClasses([]string{"a", "b"}))
	kit.Error(t, err, tensor.InvalidArgument, `class "c"`)
	_, err = images.Open(t.Context(), root, images.WithClasses([]string{"a", "a"}))
	kit.Error(t, err, tensor.InvalidArgument, "twice")
}

func TestImagesForPredictionsNeedNoClasses(t *testing.T) {
	t.Parallel()
	root := treeOf(t, "b.png a.jpg more/1.png empty/notes.txt")
	kit.OK(t, os.Symlink("..", filepath.Join(root, "more", "back")))
	folder := kit.Must(images.Open(t.Context(), root, images.WithoutClasses()))
	kit.Equal(t, []string{folder.Path(0), folder.Path(2)}, []string{filepath.Join(root, "a.jpg"), filepath.Join(root, "more", "1.png")})
	kit.Equal(t, labelsOf(t, folder), []int64{-100, -100, -100})
	_, err := images.Open(t.Context(), filepath.Join(root, "empty"), images.WithoutClasses())
	kit.Error(t, err, tensor.InvalidArgument, "has no PNG or JPEG")
	_, err = images.Open(t.Context(), root, images.WithoutClasses(), images.WithClasses(nil))
	kit.Error(t, err, tensor.InvalidArgument, "choose one")
}

func TestFoldersOfAnotherLayoutAreExplained(t *testing.T) {
	t.Parallel()
	for names, words := range map[string]string{
		"notes.txt":                  "has no folders",
		"1.png a/1.png":              "lies directly in",
		"a/1.png b/notes.txt":        "has no PNG or JPEG",
		"Train/a/1.png val/a/1.png":  "parts of a data set",
		"train/a/1.png train/b/.png": "parts of a data set",
	} {
		_, err := images.Open(t.Context(), treeOf(t, names))
		kit.Error(t, err, tensor.InvalidArgument, words)
	}
	root := treeOf(t, "a/1.png a/2.WebP")
	_, err := images.Open(t.Context(), root)
	kit.Error(t, err, tensor.Unimplemented, "2.WebP", "convert it")
	_, err = images.Open(t.Context(), filepath.Join(root, "a/1.png"))
	kit.Error(t, err, tensor.InvalidArgument, "is a file")
	_, err = images.Open(t.Context(), filepath.Join(root, "missing"))
	kit.Error(t, err, tensor.NotFound, "missing")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = images.Open(ctx, root)
	kit.Error(t, err, context.Canceled)
}

func TestACursorBelongsToOneListOfFiles(t *testing.T) {
	t.Parallel()
	open := func(root string) *images.Source {
		return kit.Must(images.NewSource(kit.Must(images.Open(t.Context(), root)), images.Config{}, 1))
	}
	_, cursors, err := fieldsOf(open(treeOf(t, "a/1.png a/2.png")), dataset.Cursor{})
	kit.OK(t, err)
	_, _, err = fieldsOf(open(treeOf(t, "a/1.png a/2.png")), cursors[0])
	kit.OK(t, err)
	resized := tree(t, map[string][]byte{"a/1.png": counting(1, 1), "a/2.png": counting(9, 9)})
	for _, root := range []string{treeOf(t, "a/1.png a/3.png"), treeOf(t, "a/1.png b/2.png"), resized} {
		_, _, err = fieldsOf(open(root), cursors[0])
		kit.Error(t, err, tensor.FailedPrecondition, "another list of images")
	}
}

func TestOnlyTheFilesThatAreNeededAreRead(t *testing.T) {
	t.Parallel()
	folder := photos(t, 12, 8)
	whole := kit.Must(images.NewSource(folder, images.Config{}, 4))
	second := kit.Must(images.NewSource(folder, images.Config{}, 4, dataset.WithPartition(1, 2, 2)))
	_, cursors, err := fieldsOf(whole, dataset.Cursor{})
	kit.OK(t, err)
	for _, example := range []int{0, 1, 2, 3, 4, 5, 8} {
		kit.OK(t, os.Remove(folder.Path(example)))
	}
	_, _, err = fieldsOf(second, cursors[0])
	kit.OK(t, err)
	_, _, err = fieldsOf(whole, cursors[0])
	kit.Error(t, err, tensor.NotFound, folder.Path(4))
	kit.OK(t, os.WriteFile(folder.Path(9), counting(8, 8), 0o600))
	_, _, err = fieldsOf(whole, dataset.Cursor{Examples: 9})
	kit.Error(t, err, tensor.FailedPrecondition, folder.Path(9), "has changed")
}
