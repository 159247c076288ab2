package tensorboard

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/train/tensorboard/internal/pb"
)

// eventFiles returns the names that TensorBoard reads, in its order.
func eventFiles(folder string) ([]string, error) {
	entries, err := os.ReadDir(folder)
	var names []string
	for _, entry := range entries {
		if !entry.IsDir() && strings.Contains(entry.Name(), "tfevents") {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

var ourName = regexp.MustCompile(`^(.*)\.lockstep-(\d{9})$`)

// nameAfter returns a name that sorts after the earlier ones, whatever this clock and theirs have said.
func nameAfter(earlier []string, now time.Time) string {
	const format = "%s.lockstep-%09d"
	name := fmt.Sprintf(format, fmt.Sprintf("events.out.tfevents.%010d", now.Unix()), 0)
	if len(earlier) == 0 || name > earlier[len(earlier)-1] {
		return name
	}
	last := earlier[len(earlier)-1]
	parts := ourName.FindStringSubmatch(last)
	if parts == nil {
		return fmt.Sprintf(format, last, 0)
	}
	count, _ := strconv.Atoi(parts[2]) // it has nine digits
	return fmt.Sprintf(format, parts[1], count+1)
}

// tagsAfter returns those of the curves that have, or once had, a value after a step.
func tagsAfter(step int, folder string, names []string) ([]string, error) {
	tags := map[string]bool{}
	known := proto.UnmarshalOptions{DiscardUnknown: true}
	var at pb.EventStep
	visit := func(record []byte) {
		if known.Unmarshal(record, &at) != nil || at.GetStep() <= int64(step) { // as most are, so it is worth not decoding them
			return
		}
		var event pb.Event
		if known.Unmarshal(record, &event) != nil {
			return
		}
		for _, value := range event.GetSummary().GetValues() {
			tags[value.GetTag()] = true
		}
	}
	for _, name := range names {
		if err := readRecords(filepath.Join(folder, name), visit); err != nil {
			return nil, err
		}
	}
	return slices.Sorted(maps.Keys(tags)), nil
}
