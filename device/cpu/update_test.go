package cpu_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

type (
	scope   = *ops.Scope
	handles = []ops.Handle
)

// A large value is shared by a union, and updated in place.
const large = 128 << 10

// newDevice returns a CPU device, or a parallel device over several.
func newDevice(t *testing.T, replicas int, options ...cpu.Option) customdevice.Device {
	var devices []customdevice.Device
	for i := range replicas {
		devices = append(devices, kit.CPU(t, i, options...))
	}
	if replicas == 1 {
		return devices[0]
	}
	return kit.Over(t, devices...)
}

func aloneAndInAUnion(t *testing.T, test func(*testing.T, customdevice.Device)) {
	t.Run("alone", func(t *testing.T) { test(t, newDevice(t, 1)) })
	t.Run("in a union", func(t *testing.T) { test(t, newDevice(t, 3)) })
}

// memoryOf adds up that of a device's leaves.
func memoryOf(d customdevice.Device) (sum cpu.MemoryStats) {
	for _, leaf := range customdevice.Leaves(d) {
		own := leaf.(*cpu.Device).Memory()
		sum = cpu.MemoryStats{InUse: sum.InUse + own.InUse, Pooled: sum.Pooled + own.Pooled, Limit: sum.Limit + own.Limit}
	}
	return sum
}

func read(t *testing.T, h ops.Handle) *tensor.Tensor { return kit.Must(h.Read(t.Context())) }

// filledVariable lies in the device's own memory, unlike one that is made from a tensor.
func filledVariable(t *testing.T, d customdevice.Device, name string, value float64, shape ...int) *variable.Variable {
	v := kit.Variable(t, d, name, kit.Must(tensor.Zeros(tensor.Float32, shape...)))
	kit.Run(t, d, func(s scope) { v.Assign(s, ops.Fill(s, tensor.Float32, value, shape...)) })
	return v
}

func increment(s scope, v *variable.Variable) { v.Assign(s, ops.Add(s, v.Read(s), kit.Scalar(s, 1))) }

// A counter is a large variable that a traced step raises by one, and another that adds up its values.
type counter struct {
	count, total *variable.Variable
	next         *function.Function
}

func newCounter(t *testing.T, d customdevice.Device) counter {
	c := counter{count: filledVariable(t, d, "count", 0, large/4), total: filledVariable(t, d, "total", 0, large/4)}
	c.next = function.New("next", func(s scope, _ handles) handles {
		increment(s, c.count)
		c.total.AssignAdd(s, c.count.Read(s))
		return nil
	})
	return c
}

func (c counter) advance(t *testing.T, steps int) {
	for range steps {
		kit.Run(t, c.count.Device(), func(s scope) { c.next.Call(s) })
	}
}

// uniformValue returns the number that fills a tensor.
func uniformValue(t *testing.T, x *tensor.Tensor) float32 {
	t.Helper()
	values := kit.Must(tensor.View[float32](x))
	if i := slices.IndexFunc(values, func(value float32) bool { return value != values[0] }); i >= 0 {
		t.Errorf("element %d is %v, and the first %v", i, values[i], values[0])
	}
	return values[0]
}

// steps returns how many the scope sees, and checks that they are whole.
func (c counter) steps(t *testing.T, s scope) int {
	t.Helper()
	count, total := uniformValue(t, read(t, c.count.Read(s))), uniformValue(t, read(t, c.total.Read(s)))
	if total != count*(count+1)/2 {
		t.Errorf("the count is %v and the total %v", count, total)
	}
	return int(count)
}

func (c counter) is(t *testing.T, want int) {
	t.Helper()
	kit.Run(t, c.count.Device(), func(s scope) { kit.Equal(t, c.steps(t, s), want) })
}

func TestAnUpdateOfWhatNobodyElseSeesTakesNoMemory(t *testing.T) {
	for _, replicas := range []int{1, 2} {
		// There is room for the counter, and for the value that the second variable is made from.
		d := newDevice(t, replicas, cpu.WithMemoryLimit(int64(3*large/replicas+4096)))
		c := newCounter(t, d)
		kept(t, d, func(s scope) ops.Handle { return ones(s, large) })
		c.advance(t, 5)
		c.is(t, 5)
		kit.Equal(t, memoryOf(d).InUse, 3*large)
	}
}

func TestWhoeverHoldsAnOldValueKeepsItOverUpdates(t *testing.T) {
	keep := func(t *testing.T, c counter, view func(scope, ops.Handle) ops.Handle) (kept ops.Handle) {
		kit.Run(t, c.count.Device(), func(s scope) { kept = s.Keep(view(s, c.count.Read(s))) })
		t.Cleanup(kept.Release)
		return kept
	}
	itself := func(_ scope, x ops.Handle) ops.Handle { return x }
	// Each takes hold of the count, calls meanwhile, and returns what it then sees.
	for name, hold := range map[string]func(t *testing.T, c counter, meanwhile func()) *tensor.Tensor{
		"a snapshot": func(t *testing.T, c counter, meanwhile func()) (seen *tensor.Tensor) {
			other := kit.Variable(t, c.count.Device(), "other", 0)
			kit.Run(t, c.count.Device(), func(s scope) {
				read(t, other.Read(s))
				meanwhile()
				seen = read(t, c.count.Read(s))
			})
			return seen
		},
		"a kept handle": func(t *testing.T, c counter, meanwhile func()) *tensor.Tensor {
			kept := keep(t, c, itself)
			meanwhile()
			return read(t, kept)
		},
		"a view": func(t *testing.T, c counter, meanwhile func()) *tensor.Tensor {
			kept := keep(t, c, func(s scope, x ops.Handle) ops.Handle { return ops.Reshape(s, x, 8, -1) })
			meanwhile()
			return read(t, kept)
		},
		"a captured handle": func(t *testing.T, c counter, meanwhile func()) *tensor.Tensor {
			kept := keep(t, c, itself)
			f := function.New("captures", func(s scope, _ handles) handles { return handles{ops.Abs(s, kept)} })
			call := func(s scope) ops.Handle { return f.Call(s)[0] }
			kit.Must(ops.Eval(t.Context(), c.count.Device(), call))
			meanwhile()
			return kit.Must(ops.Eval(t.Context(), c.count.Device(), call))
		},
		"another variable": func(t *testing.T, c counter, meanwhile func()) *tensor.Tensor {
			other := filledVariable(t, c.count.Device(), "other", 0, large/4)
			kit.Run(t, c.count.Device(), func(s scope) { other.Assign(s, c.count.Read(s)) })
			meanwhile()
			return kit.Must(ops.Eval(t.Context(), nil, other.Read))
		},
		"a result that is still to be computed": func(t *testing.T, c counter, meanwhile func()) *tensor.Tensor {
			f := function.New("returns", func(s scope, _ handles) handles {
				c.count.Assign(s, ops.Abs(s, c.count.Read(s)))
				return handles{c.count.Read(s)}
			})
			var kept ops.Handle
			kit.Run(t, c.count.Device(), func(s scope) { kept = s.Keep(f.Call(s)[0]) })
			defer kept.Release()
			meanwhile()
			return read(t, kept)
		},
	} {
		t.Run(name, func(t *testing.T) {
			aloneAndInAUnion(t, func(t *testing.T, d customdevice.Device) {
				c := newCounter(t, d)
				c.advance(t, 2)
				seen := hold(t, c, func() { c.advance(t, 3); c.is(t, 5) })
				kit.Equal(t, uniformValue(t, seen), 2)
				c.is(t, 5)
			})
		})
	}
}

func TestAStepThatFailsAfterItsUpdateChangesNothing(t *testing.T) {
	aloneAndInAUnion(t, func(t *testing.T, d customdevice.Device) {
		c, errRegret := newCounter(t, d), errors.New("regret")
		for _, reads := range []bool{false, true} {
			kit.Error(t, ops.Run(t.Context(), d, func(s scope) error {
				c.next.Call(s)
				if reads {
					c.next.Call(s)
					kit.Equal(t, c.steps(t, s), 2)
				}
				return errRegret
			}), errRegret)
			c.is(t, 0)
			kit.Equal(t, memoryOf(d).InUse, 2*large)
		}
	})
}

func TestOneResultOfAnUpdateCanBeReplacedBeforeTheOtherIsRead(t *testing.T) {
	aloneAndInAUnion(t, func(t *testing.T, d customdevice.Device) {
		c := newCounter(t, d)
		c.advance(t, 2)
		kit.Run(t, d, func(s scope) { c.count.Assign(s, ones(s, large)) })
		kit.Equal(t, uniformValue(t, kit.Must(ops.Eval(t.Context(), d, c.total.Read))), 3)
		kit.Equal(t, memoryOf(d).InUse, 2*large)
	})
}

func TestAStepFailsByItselfIfItsUpdateNeedsACopyThatDoesNotFit(t *testing.T) {
	for _, replicas := range []int{1, 2} {
		d := newDevice(t, replicas, cpu.WithMemoryLimit(int64(3*large/replicas+4096)))
		c := newCounter(t, d)
		c.advance(t, 1)
		old := kept(t, d, c.count.Read)
		kept(t, d, func(s scope) ops.Handle { return ones(s, large) })
		kit.Error(t, kit.Try(t, d, func(s scope) { c.next.Call(s) }), tensor.ResourceExhausted)
		c.is(t, 1)
		old.Release()
		c.advance(t, 1)
		c.is(t, 2)
	}
}

func TestAnUpdateThatFindsNoMemoryIsDoneOnceThereIsSome(t *testing.T) {
	d := newDevice(t, 1, cpu.WithMemoryLimit(3*large+4096))
	c := newCounter(t, d)
	kept(t, d, func(s scope) ops.Handle { return ones(s, large) })
	// The update cannot know of a snapshot that has not read the count yet.
	other := kit.Variable(t, d, "other", 0)
	kit.Run(t, d, func(s scope) {
		other.Read(s)
		c.advance(t, 1)
		_, err := ops.Eval(t.Context(), d, c.count.Read)
		kit.Error(t, err, tensor.ResourceExhausted)
		kit.Equal(t, c.steps(t, s), 0)
	})
	c.is(t, 1)
}

func TestReadersBesideTrainingSeeOnlyWholeSteps(t *testing.T) {
	aloneAndInAUnion(t, func(t *testing.T, d customdevice.Device) {
		c, steps := newCounter(t, d), kit.Size(200, 25)
		var readers sync.WaitGroup
		var done atomic.Bool
		looked := make(chan struct{}, 1)
		for range 2 {
			readers.Go(func() {
				for last := 0; !done.Load(); {
					err := ops.Run(context.Background(), d, func(s scope) error {
						seen := c.steps(t, s)
						if seen < last {
							return fmt.Errorf("step %d is seen after step %d", seen, last)
						}
						last = seen
						return nil
					})
					if err != nil {
						t.Error(err)
					}
					select {
					case looked <- struct{}{}:
					default:
					}
				}
			})
		}
		for range steps / 5 {
			c.advance(t, 5)
			<-looked
		}
		done.Store(true)
		readers.Wait()
		c.is(t, steps)
	})
}
