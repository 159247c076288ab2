package cores

import (
	"context"
	"os"
	"runtime"
)

// WithSharers returns a context whose jobs keep to one of so many equal shares of the process's cores, and have at least
// one. It is for work that shares those with other processes. A user's GOMAXPROCS is not divided.
func WithSharers(ctx context.Context, sharers uint64) context.Context {
	if sharers <= 1 || userHasChosen() {
		return ctx
	}
	// Not Count, which a launcher may have divided among the same processes already.
	procs := uint64(runtime.GOMAXPROCS(0))
	return WithLimit(ctx, int(procs/sharers))
}

func userHasChosen() bool { return os.Getenv("GOMAXPROCS") != "" }
