// Package tensorboard writes the curves of a job of train.Fit as event files, which TensorBoard shows.
package tensorboard

import (
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

const (
	lossTag      = "loss"
	rateTag      = "learning_rate"
	speedTag     = "examples_per_second"
	normTag      = "gradient_norm"
	metricPrefix = "metrics/" // which keeps users' names apart from ours
)

// Curves returns a monitor that writes a job's curves to a local folder, which it makes if need be. Each step adds its loss, learning
// rate, speed, gradient norm and metrics to the subfolder train, and each validation adds its loss and metrics to the subfolder
// validation. TensorBoard shows those as two runs.
//
// A job that resumes continues its curves, and no step is missing or shown twice. A job that starts from the beginning hides the curves
// that the folder has, so give each job its own. No file is ever changed or removed. The monitor serves one job at a time.
func Curves(folder string) train.Monitor {
	c := &curves{folder: folder}
	return c.record
}

type curves struct {
	folder               string
	training, validation run
	points               []point // reused
}

func (c *curves) record(e train.Event) (err error) {
	switch e.Kind {
	case train.Started:
		if c.folder == "" || strings.Contains(c.folder, "://") {
			return invalid.Argument("TensorBoard's curves need a local folder, not %q; give one such as runs/first", c.folder)
		}
		err = c.start(e)
	case train.Stepped:
		err = c.stepped(e)
	case train.Validated:
		err = c.validated(e.Validation)
	case train.Saving:
		err = errors.Join(c.training.sync(), c.validation.sync())
	case train.Ended:
		err = c.close()
	}
	return c.explain(err)
}

func (c *curves) start(e train.Event) error {
	if err := c.close(); err != nil {
		return err
	}
	if err := c.training.start(filepath.Join(c.folder, "train"), e.Steps); err != nil {
		return err
	}
	return c.validation.start(filepath.Join(c.folder, "validation"), e.Validation.Step)
}

func (c *curves) stepped(e train.Event) error {
	c.points = append(c.points[:0], point{lossTag, e.Loss}, point{rateTag, e.Rate})
	if e.StepTime > 0 {
		c.points = append(c.points, point{speedTag, float64(e.BatchSize) / e.StepTime.Seconds()})
	}
	if e.GradientNorm != 0 {
		c.points = append(c.points, point{normTag, e.GradientNorm})
	}
	c.addMetrics(e.Metrics)
	return c.training.write(e.Steps, c.points)
}

func (c *curves) validated(e train.Evaluation) error {
	c.points = c.points[:0]
	metrics := maps.Clone(e.Metrics)
	loss, found := metrics["loss"]
	if found {
		c.points = append(c.points, point{lossTag, loss})
		delete(metrics, "loss")
	}
	c.addMetrics(metrics)
	return c.validation.write(e.Step, c.points)
}

func (c *curves) addMetrics(metrics map[string]float64) {
	first := len(c.points)
	for name, value := range metrics {
		c.points = append(c.points, point{metricPrefix + plaintext.Of(name), value})
	}
	slices.SortFunc(c.points[first:], func(a, b point) int { return strings.Compare(a.tag, b.tag) })
}

func (c *curves) close() error { return errors.Join(c.training.close(), c.validation.close()) }

func (c *curves) explain(err error) error {
	code, remedy := tensor.FailedPrecondition, "give a folder that this process can write to"
	switch {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrPermission):
		code = tensor.PermissionDenied
	case errors.Is(err, syscall.ENOSPC):
		code, remedy = tensor.ResourceExhausted, "make room there, or give another folder"
	}
	return tensor.Errorf(code, "writing TensorBoard's curves to %q: %w; %s", c.folder, err, remedy)
}
