package client

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/invalid"
)

var errNotRemote = invalid.Argument("the device is not a worker's; get one from a remote.Cluster")

// CheckRemote returns an error unless d is a worker's device, or wraps one.
func CheckRemote(d customdevice.Device) error {
	if _, ok := customdevice.Find[*device](d); !ok {
		return errNotRemote
	}
	return nil
}

// PublishedType returns the type of what is published under a name on the device's worker.
func PublishedType(ctx context.Context, d customdevice.Device, name string) (customdevice.Type, error) {
	reply, err := askWorker(ctx, d, &protocol.Request{Kind: &protocol.Request_Describe{Describe: wire.Text(name)}})
	if err != nil {
		return customdevice.Type{}, err
	}
	return wire.DecodeType(reply.Type, 1)
}

// Withdraw frees what is published under a name on the device's worker.
func Withdraw(ctx context.Context, d customdevice.Device, name string) error {
	_, err := askWorker(ctx, d, &protocol.Request{Kind: &protocol.Request_Withdraw{Withdraw: wire.Text(name)}})
	return err
}

func askWorker(ctx context.Context, on customdevice.Device, request *protocol.Request) (*protocol.Reply, error) {
	d, ok := customdevice.Find[*device](on)
	if !ok {
		return nil, errNotRemote
	}
	reply, err := d.placement.Load().conn.ask(ctx, request, nil)
	if err != nil {
		return nil, err
	}
	return reply, wire.DecodeFailure(reply.Failure, d.Name(), nil)
}
