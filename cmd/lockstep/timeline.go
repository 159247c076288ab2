package main

import (
	"fmt"
	"io"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/logging"
)

// timelineCalls is how many calls --trace keeps over all replicas, which makes a file of about 25 MB.
const timelineCalls = 100_000

type timeline []*logging.Device

// recordTimeline replaces each device with one that records its calls.
func recordTimeline(devices []customdevice.Device) (t timeline) {
	for i, d := range devices {
		t = append(t, logging.New(d, logging.WithCapacity(timelineCalls/len(devices))))
		devices[i] = t[i]
	}
	return t
}

func (t timeline) save(path string, log io.Writer) error {
	if dropped := t[0].Dropped(); dropped > 0 {
		_, _ = fmt.Fprintf(log, "the trace holds each replica's last %d calls, and leaves out the %d before them\n", timelineCalls/len(t), dropped)
	}
	return atomicfile.Write(path, func(w io.Writer) error { return logging.WriteTrace(w, t...) })
}
