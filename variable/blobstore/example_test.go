package blobstore_test

import (
	"context"
	"errors"
	"fmt"

	"gocloud.dev/blob/memblob"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/variable"
	"github.com/lockstep/lockstep/variable/blobstore"
)

func Example() {
	ctx, bucket := context.Background(), memblob.OpenBucket(nil) // or blob.OpenBucket(ctx, "s3://…")
	checkpoints := variable.NewCheckpoints(blobstore.New(bucket))
	w, err := variable.New(ctx, cpu.New(0), "w", []float32{1, 2})
	if err != nil {
		panic(err)
	}
	if err := checkpoints.Save(ctx, 100, []*variable.Variable{w}, nil); err != nil {
		panic(err)
	}
	restored, err := checkpoints.Restore(ctx, []*variable.Variable{w})
	fmt.Println(restored.Name, errors.Join(err, bucket.Close()))
	// Output: checkpoint-000000100.safetensors <nil>
}
