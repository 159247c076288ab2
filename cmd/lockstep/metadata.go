package main

import (
	"context"
	"encoding/json"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/variable"
)

// The keys under which a model's file says how data become its inputs. Their values are JSON, and part of what users store.
const (
	encoderKey = "lockstep.encoder" // a tabular.Encoder, with a field for each input and then one for the labels
	imagesKey  = "lockstep.images"  // an imageEncoding
)

// inheritMetadata takes the encoding that the weights were trained with: that of the checkpoint, of --init, or of the model.
func (t *trainer) inheritMetadata(ctx context.Context, trains bool) {
	t.metadata = map[string]string{}
	if !t.relearn {
		t.adoptMetadata(t.network.metadata)
		own := metadataAt(t.init)
		if t.init != "" && t.metadata[encoderKey] != "" && own[encoderKey] == "" {
			t.logger.WarnContext(ctx, "the weights of --init have no encoding of a table, so that of --model is used; if they were trained with another, pass --relearn")
		}
		t.adoptMetadata(own)
	}
	if len(t.metadata) > 0 {
		warnOfUnusedChoices(ctx, t.logger, t.encodingChoices(), "; to use them, pass --relearn")
	}
	if trains {
		t.adoptMetadata(metadataAt(t.checkpoint))
	}
	t.inheritsEncoder = t.metadata[encoderKey] != ""
}

func (t *trainer) adoptMetadata(stored map[string]string) {
	for _, key := range []string{encoderKey, imagesKey} {
		if stored[key] != "" {
			t.metadata[key] = stored[key]
		}
	}
}

// weightsMetadata leaves out an encoder that only takes numbers as they are. So a table of those gives the file, and the hash, that
// the same numbers in arrays do. It stays if the model's file has an encoder too, which would otherwise take its place.
func (t *trainer) weightsMetadata() map[string]string {
	if t.network.metadata[encoderKey] != "" {
		return t.metadata
	}
	metadata, encoder := maps.Clone(t.metadata), new(tabular.Encoder)
	changesValues := func(field tabular.FieldInfo) bool { return field.Learned || field.IDs > 0 }
	err := json.Unmarshal([]byte(metadata[encoderKey]), encoder)
	if err == nil && !slices.ContainsFunc(encoder.Fields(), changesValues) {
		delete(metadata, encoderKey)
	}
	return metadata
}

// warnOfColumnOrder is for weights that come without an encoding, since nothing else shows that a table's columns have moved.
func (t *trainer) warnOfColumnOrder(ctx context.Context, e *encoding) {
	if columns := e.fields[0].Columns; t.init != "" && !t.relearn && len(columns) > 1 {
		t.logger.WarnContext(ctx, "the weights of --init do not name their columns, so the table must have them in the order of training; "+
			"an ONNX file from --out, or a checkpoint, would name them", "columns", someOf(columns))
	}
}

// metadataAt returns none for a pipe, which can be read only once, and leaves it to the loading to explain a bad file.
func metadataAt(path string) map[string]string {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() && !info.IsDir() {
		return nil
	}
	metadata, _ := variable.ReadMetadata(path)
	return metadata
}

// encodingChoices returns the flags that decide an encoding, as they would be typed.
func (f *trainFlags) encodingChoices() string {
	return strings.TrimSpace(f.tableFlags.choices() + " " + f.imageFlags.choices())
}

func warnOfUnusedChoices(ctx context.Context, logger *slog.Logger, choices, remedy string) {
	if choices != "" {
		logger.WarnContext(ctx, "the model was saved with an encoding of its data, which takes the place of these flags"+remedy, "flags", choices)
	}
}
