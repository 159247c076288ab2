package testkit

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
)

// A Fabric stands for a library of native collectives. The replicas that use it meet in a group of its own, and so would
// wait for ever for one that has gone to the host.
type Fabric struct {
	Unasked bool         // its devices break the contract, and do not agree first
	Calls   atomic.Int64 // that its devices have run natively

	mu      sync.Mutex
	filling map[fabricCall]*fabricGroup // those that not all replicas have come to
}

// A fabricCall tells the collectives of concurrent steps apart only by their lines.
type fabricCall struct {
	index int
	line  string
}

type fabricGroup struct {
	*collective.Group
	missing int
}

// Attach returns d with native collectives, under the given name.
func (f *Fabric) Attach(d customdevice.Device, library string) customdevice.Device {
	return &attached{customdevice.Intercept(d, f.intercept), library}
}

type attached struct {
	customdevice.Device
	library string
}

func (a *attached) CollectiveLibrary() string   { return a.library }
func (a *attached) Unwrap() customdevice.Device { return customdevice.Unwrap(a.Device) }

func (f *Fabric) intercept(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
	if def, err := customdevice.LookupOp(call.Op.Name); err != nil || !def.Collective {
		return next(ctx, call)
	}
	if !f.Unasked {
		native, err := call.Site.AgreeOnNative(ctx, call.Op)
		if err != nil {
			return nil, err
		}
		if !native {
			return nil, customdevice.ErrDeclined
		}
	}
	f.Calls.Add(1)
	call.Site.Group = f.groupAt(call.Site)
	return next(ctx, call)
}

func (f *Fabric) groupAt(site customdevice.Site) *collective.Group {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.filling == nil {
		f.filling = map[fabricCall]*fabricGroup{}
	}
	key := fabricCall{site.Index, site.Line}
	if f.filling[key] == nil {
		f.filling[key] = &fabricGroup{Must(collective.NewGroup(site.Replicas)), site.Replicas}
	}
	g := f.filling[key]
	g.missing--
	if g.missing == 0 {
		delete(f.filling, key)
	}
	return g.Group
}
