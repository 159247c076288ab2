package job

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// With a nil member, as in a job of one process, these functions only hand on what they are given.

type message[T any] struct {
	Value   T           `json:"value"`
	Code    tensor.Code `json:"code,omitempty"`
	Failure string      `json:"failure,omitempty"`
}

// unmarshal is set by the first Join, which every group of processes comes from. So a program that joins no job links no
// JSON decoder, which is a fiftieth of a small one.
var (
	unmarshal func(text []byte, value any) error
	firstJoin sync.Once
)

// Tally returns every process's value, and this one's error or else the first of the others'. The values are nil only
// if the processes could not exchange them. It goes on even if ctx has ended, since the others wait for it.
//
// Processes that send the same may share one value, so the values must not be changed in ways that differ between them.
//
// Whatever happens, it is one call on c. A call can succeed in some processes alone, so a second one that depended on
// its outcome would put all later calls out of turn.
func Tally[T any](ctx context.Context, c *collective.Comm, about Topic, value T, err error) ([]T, error) {
	if c == nil {
		return []T{value}, err
	}
	own := message[T]{Value: value, Code: tensor.CodeOf(err)}
	if err != nil {
		own.Failure = err.Error()
	}
	text, _ := json.Marshal(own) // the callers' values are plain
	all, gatherErr := collective.AllGather(context.WithoutCancel(ctx), c, nil, append(text, '\n'), collective.WithLabel(about.label))
	if gatherErr != nil {
		return nil, cmp.Or(err, astray(gatherErr))
	}
	values := make([]T, c.Size())
	var other message[T]
	var previous []byte
	for process := range values {
		text, all, _ = bytes.Cut(all, []byte{'\n'})
		if process == 0 || !bytes.Equal(text, previous) { // nearly always, all say the same
			other, previous = message[T]{}, text
			if err := unmarshal(text, &other); err != nil {
				return nil, tensor.Errorf(tensor.DataLoss, "process %d sent something that cannot be read (%w); run one version everywhere", process, err)
			}
		}
		if other.Code != 0 && err == nil {
			err = tensor.Errorf(other.Code, "process %d: %s", process, other.Failure)
		}
		values[process] = other.Value
	}
	return values, err
}

// Gather is [Tally] for callers that need the values only if no process has an error.
func Gather[T any](ctx context.Context, c *collective.Comm, about Topic, value T, err error) ([]T, error) {
	values, err := Tally(ctx, c, about, value, err)
	if err != nil {
		return nil, err
	}
	return values, nil
}

// Agree is [Gather] for a text that must be the same everywhere.
func Agree(ctx context.Context, c *collective.Comm, about Topic, text string, err error) error {
	texts, err := Gather(ctx, c, about, []byte(text), err) // as a string, JSON would change what is not UTF-8
	other := slices.IndexFunc(texts, func(f []byte) bool { return !bytes.Equal(f, texts[0]) })
	if other < 0 {
		return err
	}
	return errDiffers(about.label, texts[0], other, texts[other])
}

func errDiffers(about string, first []byte, process int, other []byte) error {
	return invalid.Argument("the processes must agree on %s, but process 0 has %s, and process %d has %s", about, first, process, other)
}

func astray(err error) error {
	if errors.Is(err, tensor.InvalidArgument) {
		return fmt.Errorf("the processes have gone different ways, and must all run the same steps: %w", err)
	}
	return err
}

// Describe returns a tensor's type and checksum, as a text for [Agree].
func Describe(t *tensor.Tensor) string {
	return fmt.Sprintf("%v with checksum %08x", customdevice.TypeOf(t), digest.Checksum(t))
}
