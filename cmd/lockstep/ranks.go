package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/collective/mpi"
	"github.com/lockstep/lockstep/collective/tcp"
)

// rankFlags make this process one rank of a job.
type rankFlags struct {
	mpi, nativeMPI, tcp     bool
	tcpTimeout, joinTimeout time.Duration
}

func (f *rankFlags) addTo(cmd *cobra.Command, verb string) {
	flags := cmd.Flags()
	flags.BoolVar(&f.tcp, "tcp", false, verb+" the processes that torchrun, srun or Kubernetes has started")
	flags.DurationVar(&f.tcpTimeout, "tcp-timeout", 30*time.Second, "how long a rank may be silent before the job fails")
	flags.DurationVar(&f.joinTimeout, "join-timeout", 10*time.Minute, "how long to wait for the other ranks to start; if it is given, also for workers")
	flags.BoolVar(&f.mpi, "mpi", false, verb+" the ranks of an MPI job")
	flags.BoolVar(&f.nativeMPI, "mpi-native", false, "use MPI's own all-reduce, whose order of additions is its own")
}

func (f *rankFlags) isRank() bool { return f.mpi || f.tcp }

func (f *rankFlags) rules() []rule {
	return []rule{
		{"tcp", !f.tcp || !f.mpi, "given without --mpi"},
		{"tcp-timeout", f.tcp, "given with --tcp"},
		{"tls-verify-clients", f.tcp, "given with --tcp"},
		{"mpi-native", f.mpi || !f.nativeMPI, "given with --mpi"},
	}
}

// A rank is this process's part in a job, of either kind.
type rank struct {
	work     collective.Transport
	farewell collective.Transport // on which the ranks learn how the job has ended, whatever has become of the first
	finalize func(context.Context) error
}

func (f *rankFlags) joinMPI() (rank, error) {
	var options []mpi.Option
	if f.nativeMPI {
		options = append(options, mpi.WithNativeAllReduce())
	}
	job, err := mpi.Init(options...)
	if err != nil {
		return rank{}, err
	}
	// A rank of an earlier release makes them in this order too, and so is told at once that it cannot join.
	farewell := job.Transport()
	return rank{work: job.Transport(), farewell: farewell, finalize: job.Finalize}, nil
}

// A duplicator is a transport from package tcp. Only the command needs a second among the same ranks.
type duplicator interface {
	Duplicate(context.Context) (collective.Transport, error)
}

func (f *rankFlags) joinTCP(ctx context.Context, secure *tlsFlags) (rank, error) {
	if *secure != (tlsFlags{}) && secure.certificate == "" {
		return rank{}, errors.New("a rank with TLS of its own needs a certificate; give --tls-cert and --tls-key, or only set LOCKSTEP_TOKEN")
	}
	config, err := secure.config()
	if err != nil {
		return rank{}, err
	}
	work, err := tcp.Join(ctx, tcp.WithTLS(config), tcp.WithTimeout(f.tcpTimeout), tcp.WithJoinTimeout(f.joinTimeout))
	if err != nil {
		return rank{}, err
	}
	farewell, err := work.(duplicator).Duplicate(ctx)
	if err != nil {
		return rank{}, errors.Join(err, work.Close())
	}
	return rank{work, farewell, func(context.Context) error { return nil }}, nil
}

// farewellTimeout bounds the wait for the other ranks, once this one is done.
const farewellTimeout = time.Minute

// asRank does this process's part of a job. Only rank 0 prints, and it speaks for the others' failures too. If any rank
// fails all do, since a launcher restarts only those.
func (f *rankFlags) asRank(cmd *cobra.Command, secure *tlsFlags, work func(collective.Transport) error) (err error) {
	var r rank
	if f.mpi {
		r, err = f.joinMPI()
	} else {
		r, err = f.joinTCP(cmd.Context(), secure)
	}
	if err != nil {
		return err
	}
	if f.tcp && r.work.Size() == 1 {
		loggerTo(cmd.ErrOrStderr()).WarnContext(cmd.Context(), "--tcp has found no other ranks; a launcher, or LOCKSTEP_SIZE, says how many there are")
	}
	if r.work.Rank() > 0 {
		cmd.SetOut(io.Discard)
		cmd.SetErr(io.Discard)
	}
	err = work(r.work)
	_ = r.work.Close() // in case work has failed before anything took it over
	ctx, cancel := context.WithTimeout(context.WithoutCancel(cmd.Context()), farewellTimeout)
	defer cancel()
	outcome := sayFarewell(ctx, r.farewell, err, cmd.ErrOrStderr())
	_ = r.farewell.Close() // nothing depends on it any more
	endErr := r.finalize(ctx)
	return cmp.Or(outcome, endErr)
}
