package dataset_test

import (
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func TestHashedIDsNeverChangeAndLeaveRowZeroForPadding(t *testing.T) {
	const hashOfA, hashOfABC uint64 = 0xd24ec4f1a98c6e5b, 0x44bc2cf5ad770999 // XXH64's well-known values
	kit.Equal(t, kit.Must(dataset.HashIDs([]string{"a", "", "abc"}, 1_000_001)), []int64{1 + int64(hashOfA%1e6), 0, 1 + int64(hashOfABC%1e6)})
	kit.Equal(t, kit.Must(dataset.HashIDs([]string{"a", "é"}, 2)), []int64{1, 1})
	_, err := dataset.HashIDs(nil, 1)
	kit.Error(t, err, tensor.InvalidArgument, "2 or more")
}
