package variable

import (
	"fmt"
	"strings"
)

// ReadMetadata returns the metadata that was given to [SaveWeightsWith], to [Checkpoints.Save] or to a job of train.Fit. It
// takes the paths that [LoadWeights] does, and a folder of checkpoints, which stands for its newest. It reads only the header,
// so a model can be built to fit a vocabulary before its weights are loaded.
func ReadMetadata(path string) (map[string]string, error) {
	file, isIndex, err := locate(newestIn(path))
	if err != nil {
		return nil, fmt.Errorf("%q: %w", path, err)
	}
	if isIndex { // which only other programs write
		return map[string]string{}, nil
	}
	header, err := headerOf(file)
	if err != nil {
		return nil, fmt.Errorf("%q: %w", file, err)
	}
	return unprefixed(header.Metadata), nil
}

// prefixed returns the caller's metadata as a file holds it.
func prefixed(own map[string]string) map[string]string {
	stored := map[string]string{}
	for key, value := range own {
		stored[ownPrefix+key] = value
	}
	return stored
}

// unprefixed returns the caller's part of a file's metadata.
func unprefixed(stored map[string]string) map[string]string {
	own := map[string]string{}
	for key, value := range stored {
		if key, ok := strings.CutPrefix(key, ownPrefix); ok {
			own[key] = value
		}
	}
	return own
}
