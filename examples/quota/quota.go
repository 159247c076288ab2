package main

import (
	"context"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// withQuota wraps any device so that its live buffers never take more than limit bytes.
func withQuota(d customdevice.Device, limit int64) customdevice.Device {
	var used atomic.Int64
	return customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) (results []customdevice.Buffer, err error) {
		if call.Method == customdevice.MethodDownload || call.Method == customdevice.MethodWait {
			return next(ctx, call)
		}
		size := call.Bytes()
		defer func() {
			if results == nil { // the call freed its buffer, failed or panicked
				used.Add(-size)
			}
		}()
		if call.Method != customdevice.MethodFree && used.Add(size) > limit {
			return nil, tensor.Errorf(tensor.ResourceExhausted, "%d more bytes would pass the quota of %d", size, limit)
		}
		return next(ctx, call)
	})
}
