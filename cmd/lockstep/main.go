// Command lockstep trains a model data-parallel, runs one, compares two runs, serves and lists devices, and runs benchmarks.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/launcher"
)

func main() {
	cores.Confine()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use:           "lockstep",
		Short:         "Run one program on many devices",
		Version:       version(),
		SilenceErrors: true, SilenceUsage: true, DisableSuggestions: true,
		PersistentPreRun: func(cmd *cobra.Command, _ []string) { warnOfLauncher(cmd) },
	}
	root.PersistentFlags().Bool("json", false, "print results as JSON, one object a line")
	root.AddCommand(trainCommand(), runCommand(), compareCommand(), workerCommand(), devicesCommand(), benchCommand())
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if !errors.Is(err, errReported) {
		printError(stderr, messageOf(err))
	}
	return 1
}

func printError(log io.Writer, text string) {
	_, _ = fmt.Fprintln(log, "lockstep:", strings.ReplaceAll(text, "\n", "; "))
}

// warnOfLauncher tells of processes that were started together, for a command that could join them and is not asked to.
func warnOfLauncher(cmd *cobra.Command) {
	overMPI, err := cmd.Flags().GetBool("mpi")
	overTCP, _ := cmd.Flags().GetBool("tcp") // a command has both or neither
	launch := launcher.Detect()
	if err != nil || overMPI || overTCP || launch.Size == 1 {
		return
	}
	loggerTo(cmd.ErrOrStderr()).WarnContext(cmd.Context(),
		"a launcher started several processes, but each will run the whole job alone; to share it, pass --tcp, or under mpirun pass --mpi",
		launch.Variable, launch.Size)
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// printResult writes one line to standard output, as JSON if that was asked for.
func printResult(cmd *cobra.Command, result fmt.Stringer) error {
	asJSON, err := cmd.Flags().GetBool("json")
	switch {
	case err != nil:
		return err
	case asJSON:
		return json.NewEncoder(cmd.OutOrStdout()).Encode(result)
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), result)
	return err
}

func loggerTo(log io.Writer) *slog.Logger { return slog.New(slog.NewTextHandler(log, nil)) }
