package onnx

import (
	"maps"
	"slices"
	"unicode/utf8"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/onnx/internal/pb"
)

// Metadata returns a copy of the model's metadata_props, which onnxruntime calls custom_metadata_map: the entries of
// the file, and those of [Model.SetMetadata].
func (m *Model) Metadata() map[string]string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.metadata)
}

// SetMetadata adds or replaces an entry of the metadata that [Model.Save] writes, such as a vocabulary that the model's
// inputs need. The key and the value must be UTF-8.
func (m *Model) SetMetadata(key, value string) error {
	if m == nil || m.graph == nil {
		return errNoModel
	}
	if err := checkEntry(key, value); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.metadata[key] = value
	return nil
}

// checkEntry refuses what other runtimes could not read back as text.
func checkEntry(key, value string) error {
	switch {
	case !utf8.ValidString(key):
		return invalid.Argument("the metadata key %q is not UTF-8; convert it", key)
	case !utf8.ValidString(value):
		return invalid.Argument("the metadata value of %q is not UTF-8; convert it, or encode binary data as base64", key)
	}
	return nil
}

// metadataOf takes the last of several entries with one key, as onnxruntime does.
func metadataOf(entries []*pb.Entry) map[string]string {
	metadata := map[string]string{}
	for _, entry := range entries {
		metadata[entry.GetKey()] = entry.GetValue()
	}
	return metadata
}

// entriesOf sorts by key, so that equal models give equal files.
func entriesOf(metadata map[string]string) (entries []*pb.Entry) {
	for _, key := range slices.Sorted(maps.Keys(metadata)) {
		entries = append(entries, &pb.Entry{Key: new(key), Value: new(metadata[key])})
	}
	return entries
}
