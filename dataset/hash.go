package dataset

import (
	"github.com/cespare/xxhash/v2"

	"github.com/lockstep/lockstep/internal/invalid"
)

// HashIDs turns strings into rows of a table that has count of them, with no vocabulary. The empty string gets row 0, which is
// thus free for padding and missing values. Any other gets 1 + h mod (count - 1), where h is the XXH64 of its bytes with seed 0.
// That is the same in every release, and other languages can repeat it. Different strings may share a row.
func HashIDs(ids []string, count int) ([]int64, error) {
	if count < 2 {
		return nil, invalid.Argument("a table of %d rows has none for hashed ids, since row 0 is for padding; give it 2 or more", count)
	}
	rows := make([]int64, len(ids))
	for i, id := range ids {
		if id != "" {
			rows[i] = 1 + int64(xxhash.Sum64String(id)%uint64(count-1))
		}
	}
	return rows, nil
}
