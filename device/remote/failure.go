package remote

import (
	"errors"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/tensor"
)

func encodeFailure(err error) *protocol.Failure {
	if err == nil {
		return nil
	}
	f := &protocol.Failure{Code: uint32(tensor.CodeOf(err)), Message: asText(err.Error())}
	if call, ok := errors.AsType[*customdevice.CallError](err); ok {
		f.Call, f.Line, f.Message = asText(call.Call), asText(call.Line), asText(call.Err.Error())
	}
	return f
}

func decodeFailure(f *protocol.Failure, device customdevice.Name, site *customdevice.Site) error {
	if f == nil {
		return nil
	}
	err := tensor.Errorf(tensor.Code(max(f.Code, 1)), "%s", f.Message)
	if f.Call == "" || site == nil {
		return err
	}
	return &customdevice.CallError{Call: f.Call, Device: device, Replica: site.Replica, Replicas: site.Replicas, Line: f.Line, Err: err}
}
