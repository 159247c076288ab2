package wire

import (
	"errors"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/tensor"
)

// EncodeFailure keeps the code of an error, and the call and line that it names.
func EncodeFailure(err error) *protocol.Failure {
	if err == nil {
		return nil
	}
	f := &protocol.Failure{Code: uint32(tensor.CodeOf(err)), Message: Text(err.Error())}
	if call, ok := errors.AsType[*customdevice.CallError](err); ok {
		f.Call, f.Line, f.Message = Text(call.Call), Text(call.Line), Text(call.Err.Error())
	}
	return f
}

// DecodeFailure names the given device and site in the error of a call. The site may be nil.
func DecodeFailure(f *protocol.Failure, device customdevice.Name, site *customdevice.Site) error {
	if f == nil {
		return nil
	}
	err := tensor.Errorf(tensor.Code(max(f.Code, 1)), "%s", f.Message)
	if f.Call == "" || site == nil {
		return err
	}
	return &customdevice.CallError{Call: f.Call, Device: device, Replica: site.Replica, Replicas: site.Replicas, Line: f.Line, Err: err}
}
