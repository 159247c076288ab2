// Package progress shows how a job of train.Fit goes.
package progress

import (
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/train"
)

const (
	redrawInterval = 100 * time.Millisecond
	longestSilence = time.Minute // of a log, in an epoch that is long or endless
)

// Bar returns a monitor that draws a progress bar if out is a terminal, such as [os.Stderr]. Anywhere else it writes a line for each
// epoch, and at least one a minute. Both show the means of the loss and the metrics since the epoch or the line began, and
// each validation gets a line. The monitor serves one job at a time.
func Bar(out io.Writer) train.Monitor {
	d := &display{out: out}
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		d.isTerminal = true
		d.columns, _, _ = term.GetSize(int(file.Fd()))
	}
	return d.show
}

// A display ignores the errors of its writer, since there is nowhere left to show them.
type display struct {
	out        io.Writer
	isTerminal bool
	columns    int // of the terminal, or 0

	bar     *progressbar.ProgressBar // nil until it is drawn
	drawn   time.Time
	resumed bool        // and that has yet to be said
	last    train.Event // of a step
	span    span
}

// A span is the steps that one line is about.
type span struct {
	examples int
	elapsed  time.Duration
	loss     mean
	metrics  map[string]mean
}

type mean struct{ sum, weight float64 }

func (m mean) with(value float64, weight int) mean {
	return mean{m.sum + value*float64(weight), m.weight + float64(weight)}
}

func (m mean) value() float64 { return m.sum / m.weight }

func (d *display) show(e train.Event) error {
	switch e.Kind {
	case train.Started:
		if d.out == nil {
			return invalid.Argument("the progress bar has no writer; give it one such as os.Stderr")
		}
		d.resumed, d.span, d.last = e.Steps > 0, span{}, e
	case train.Stepped:
		d.step(e)
	case train.Validated:
		d.validated(e)
	case train.Ended:
		d.end(e)
	}
	return nil
}

func (d *display) step(e train.Event) {
	if d.resumed {
		d.printf("resumed after step %d", d.last.Steps)
		d.resumed = false
	}
	if e.Epoch != d.last.Epoch {
		d.endSpan()
	}
	d.span.add(e, e.Skipped > d.last.Skipped)
	d.last = e
	isLast := e.Steps == e.PlannedSteps
	if d.isTerminal && (isLast || time.Since(d.drawn) > redrawInterval) {
		d.draw()
	}
	if isLast || e.EpochSteps > 0 && e.Steps%e.EpochSteps == 0 || d.span.elapsed > longestSilence {
		d.endSpan()
	}
}

func (s *span) add(e train.Event, skipped bool) {
	s.examples += e.BatchSize
	s.elapsed += e.StepTime
	if skipped { // one NaN would hide all the other steps
		return
	}
	s.loss = s.loss.with(e.Loss, e.BatchSize)
	for name, value := range e.Metrics {
		if s.metrics == nil {
			s.metrics = map[string]mean{}
		}
		s.metrics[name] = s.metrics[name].with(value, e.BatchSize)
	}
}

func (d *display) draw() {
	if d.bar == nil {
		total := d.last.PlannedSteps
		if total == 0 {
			total = -1 // a spinner
		}
		d.bar = progressbar.NewOptions(total, progressbar.OptionSetWriter(d.out), progressbar.OptionSetWidth(16),
			progressbar.OptionShowCount(), progressbar.OptionSetSpinnerChangeInterval(0)) // so that it starts no goroutine
	}
	// The metrics give way, since a line that wraps cannot be drawn over.
	const barColumns, leastColumns = 52, 26
	d.bar.Describe(fmt.Sprintf("%.*s", max(d.columns-barColumns, leastColumns), d.status()))
	_ = d.bar.Set(d.last.Steps)
	d.drawn = time.Now()
}

func (d *display) status() string {
	e := d.last
	epoch := fmt.Sprint(e.Epoch + 1)
	if e.PlannedSteps > 0 && e.EpochSteps > 0 {
		epoch += fmt.Sprintf("/%d", 1+(e.PlannedSteps-1)/e.EpochSteps)
	}
	means := map[string]float64{}
	for name, m := range d.span.metrics {
		means[name] = m.value()
	}
	return fmt.Sprintf("epoch %s  %s", epoch, listed(d.span.loss.value(), means))
}

func listed(loss float64, metrics map[string]float64) string {
	parts := []string{fmt.Sprintf("loss %.4f", loss)}
	for _, name := range slices.Sorted(maps.Keys(metrics)) {
		parts = append(parts, fmt.Sprintf("%s %.4f", plaintext.Of(name), metrics[name]))
	}
	return strings.Join(parts, "  ")
}

func (d *display) endSpan() {
	if d.span.examples > 0 && !d.isTerminal {
		d.printf("%s  %.0f samples/s", d.status(), float64(d.span.examples)/max(d.span.elapsed, time.Microsecond).Seconds())
	}
	d.span = span{}
}

func (d *display) validated(e train.Event) {
	d.endSpan()
	metrics, note := maps.Clone(e.Validation.Metrics), ""
	delete(metrics, "loss")
	if e.Best.Step == e.Validation.Step {
		note = "  (best)"
	}
	d.printf("validation after step %d  %s%s", e.Validation.Step, listed(e.Validation.Metrics["loss"], metrics), note)
}

func (d *display) end(e train.Event) {
	d.endSpan()
	if d.bar != nil {
		_ = d.bar.RenderBlank() // as it stands, since a line may have taken its place
		_, _ = fmt.Fprintln(d.out)
		d.bar = nil
	}
	if e.OutOfPatience {
		d.printf("stopped early after step %d, with no improvement since step %d", e.Steps, e.Best.Step)
	}
}

// printf writes a line, above the bar if there is one.
func (d *display) printf(format string, args ...any) {
	switch {
	case d.bar != nil && d.bar.IsFinished(): // which stays where it is
		_, _ = fmt.Fprintln(d.out)
		d.bar = nil
	case d.bar != nil:
		_ = d.bar.Clear()
		d.drawn = time.Time{}
	}
	_, _ = fmt.Fprintf(d.out, format+"\n", args...)
}
