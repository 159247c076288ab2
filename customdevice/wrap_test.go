package customdevice_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

type (
	call    = customdevice.Call
	next    = customdevice.Next
	buffers = []customdevice.Buffer
)

func TestAnInterceptorCanChangeAnswerOrFailAnOp(t *testing.T) {
	cause := errors.New("no exponentials here")
	d := customdevice.Intercept(kit.CPU(t, 0), func(ctx context.Context, c call, next next) (buffers, error) {
		switch c.Name() {
		case "Fill":
			c.Op.Attrs = c.Op.Attrs.Clone()
			c.Op.Attrs["value"] = c.Op.Attrs.Float("value") + 1
		case "Neg":
			c = call{Method: customdevice.MethodUpload, Site: c.Site, Operands: buffers{customdevice.Host{Tensor: tensor.Scalar(42.0)}}}
		case "Exp":
			return nil, cause
		}
		return next(ctx, c)
	})
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) {
		x := ops.Fill(s, tensor.Float64, 1)
		kit.Is(t, x, 2.0)
		kit.Is(t, ops.Neg(s, x), 42.0)
		ops.Exp(s, x)
	}), cause)
}

func TestAnInterceptorSeesEveryByteComeAndGo(t *testing.T) {
	var live atomic.Int64
	d := customdevice.Intercept(kit.Parallel(t, 2), func(ctx context.Context, c call, next next) (buffers, error) {
		results, err := next(ctx, c)
		if c.Method == customdevice.MethodFree {
			live.Add(-c.Bytes())
		} else if err == nil && c.Method != customdevice.MethodDownload {
			live.Add(c.Bytes())
		}
		return results, err
	})
	kit.Refused(t, d, func(s *ops.Scope) {
		x := ops.Add(s, parallel.Shard(s, []int32{1, 2, 3}), ops.Const(s, int32(1)))
		parallel.Unpack(s, x)
		kit.Equal(t, live.Load(), 12+8+12)
		ops.Div(s, x, ops.Const(s, int32(0)))
	})
	kit.Equal(t, live.Load(), 0)
}

func TestWaitsAndFreesReachTheDeviceWhateverTheInterceptorDoes(t *testing.T) {
	d := customdevice.Intercept(kit.Async(t, kit.CPU(t, 0)), func(ctx context.Context, c call, next next) (buffers, error) {
		if c.Method == customdevice.MethodWait || c.Method == customdevice.MethodFree {
			panic("no")
		}
		return next(ctx, c)
	})
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { ops.Neg(s, ops.Const(s, 1)) }), tensor.Internal, "Wait", "wrap_test.go")
}

func TestADeclinedFusedOpIsDecomposedWithNoRoundTrip(t *testing.T) {
	log := logging.New(kit.CPU(t, 0))
	d := kit.Must(customdevice.NewFallback(kit.Failing(log, "MulAdd", customdevice.ErrDeclined), customdevice.WithoutHost()))
	kit.Run(t, kit.Over(t, d), func(s *ops.Scope) {
		x := ops.Const(s, 3)
		kit.Is(t, ops.MulAdd(s, x, x, x), 12)
	})
	kit.Equal(t, names(log), []string{"Upload", "Mul", "Add", "Download"})
	kit.Equal(t, d.Counts(), customdevice.FallbackCounts{Decomposed: map[string]int{"MulAdd": 1}})
}

func TestHostFallbacksAreCountedOrRefused(t *testing.T) {
	body := func(s *ops.Scope) { ops.Neg(s, ops.Neg(s, ops.Const(s, 1))) }
	counted := kit.Must(customdevice.NewFallback(&kit.CopyOnly{}))
	kit.Run(t, counted, body)
	kit.Equal(t, counted.Counts(), customdevice.FallbackCounts{OnHost: map[string]int{"Neg": 2}})
	strict := kit.Must(customdevice.NewFallback(&kit.CopyOnly{}, customdevice.WithoutHost()))
	kit.Error(t, kit.Try(t, kit.Over(t, strict), body), tensor.Unimplemented, "Neg", "strict")
}

func TestOnlyADeclineLeadsToFallback(t *testing.T) {
	cause := tensor.Errorf(tensor.Unimplemented, "a real failure")
	kit.Error(t, kit.Try(t, kit.Failing(kit.CPU(t, 0), "Neg", cause), func(s *ops.Scope) { ops.Neg(s, ops.Const(s, 1)) }), cause)
}

func TestAWrapperOfNothingSaysSo(t *testing.T) {
	kit.Refused(t, logging.New(nil), func(s *ops.Scope) { ops.Iota(s, 1) }, "nil")
}
