package main

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/lockstep/lockstep/train"
)

const redrawInterval = 100 * time.Millisecond

// A display shows a progress bar on a terminal, and one line an epoch elsewhere.
type display struct {
	out             io.Writer
	bar             *progressbar.ProgressBar
	drawn           time.Time
	steps, perEpoch int

	seen          int
	epochStart    time.Time
	epochExamples int
	epochLoss     float64
}

func newDisplay(out io.Writer, steps, perEpoch int) *display {
	d := &display{out: out, steps: steps, perEpoch: perEpoch, epochStart: time.Now()}
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		d.bar = progressbar.NewOptions(steps, progressbar.OptionSetWriter(out), progressbar.OptionSetWidth(16), progressbar.OptionShowCount())
	}
	return d
}

// update never fails: losing the display is no reason to lose the training.
func (d *display) update(p train.Progress) error {
	if d.seen == 0 && p.ResumedAt > 0 {
		_, _ = fmt.Fprintf(d.out, "resumed after step %d\n", p.ResumedAt)
	}
	d.seen, d.epochExamples, d.epochLoss = d.seen+p.BatchSize, d.epochExamples+p.BatchSize, d.epochLoss+p.Loss*float64(p.BatchSize)
	last := p.Steps == d.steps
	if d.bar != nil && (last || time.Since(d.drawn) > redrawInterval) {
		d.bar.Describe(d.status(p))
		_ = d.bar.Set(p.Steps)
		d.drawn = time.Now()
	}
	if last || p.Steps%d.perEpoch == 0 {
		if d.bar == nil {
			_, _ = fmt.Fprintf(d.out, "%s  %.0f samples/s\n", d.status(p), rate(d.epochExamples, time.Since(d.epochStart)))
		}
		d.epochStart, d.epochExamples, d.epochLoss = time.Now(), 0, 0
	}
	return nil
}

func (d *display) status(p train.Progress) string {
	return fmt.Sprintf("epoch %d/%d  loss %.4f", p.Epoch+1, 1+(d.steps-1)/d.perEpoch, d.epochLoss/float64(d.epochExamples))
}

func (d *display) close() {
	if !d.drawn.IsZero() {
		_, _ = fmt.Fprintln(d.out)
	}
}
