package tensorboard_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/train/progress"
	"github.com/lockstep/lockstep/train/tensorboard"
)

func ExampleCurves() {
	var job train.Job // with its data, loss and optimizer
	job.Monitors = []train.Monitor{progress.Bar(os.Stderr), tensorboard.Curves("runs/first")}
	if _, err := train.Fit(context.Background(), job); err != nil {
		log.Fatal(err)
	}
}

func Example_ownMonitor() {
	var job train.Job // with its data, loss, optimizer and validation
	job.Monitors = append(job.Monitors, func(e train.Event) error {
		if e.Kind != train.Validated {
			return nil
		}
		_, err := fmt.Printf("%d,%g\n", e.Validation.Step, e.Validation.Metrics["loss"])
		return err
	})
	if _, err := train.Fit(context.Background(), job); err != nil {
		log.Fatal(err)
	}
}
