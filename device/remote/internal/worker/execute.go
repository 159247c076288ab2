package worker

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
)

// execute queues an op on the lane's device. It returns an error only if the client has broken the protocol.
func (l *lane) execute(site customdevice.Site, request *protocol.Execute) error {
	results, types, refusal, err := l.declare(request.GetResults()...)
	if err != nil {
		return err
	}
	if refusal == nil {
		refusal = l.enqueue(site, request, results, types)
	}
	if refusal != nil {
		l.refuse(request.GetOp(), &site, refusal)
	}
	return nil
}

// enqueue checks an op, and gives its results their buffers.
func (l *lane) enqueue(site customdevice.Site, request *protocol.Execute, results []*value, types []customdevice.Type) error {
	operands := make([]customdevice.Buffer, len(request.GetOperands()))
	for i, id := range request.GetOperands() {
		v, err := l.acquire(id)
		if err != nil {
			return err
		}
		defer l.session.release(v)
		operands[i] = v.buffer
	}
	op, err := l.checkedOp(&site, request, operands, types)
	if err != nil {
		return err
	}
	buffers, err := l.device.Execute(l.ctx, site, op, operands)
	for i, b := range buffers {
		results[i].buffer = b
	}
	return err
}
