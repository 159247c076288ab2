// Package tcp carries collectives over TCP, among the processes that a launcher has started. It is plain Go.
//
//	transport, err := tcp.Join(ctx)
//	device, err := parallel.Join(ctx, transport, cpu.Devices(2))
//
// It knows torchrun, Slurm's srun, Kubeflow, and Kubernetes' indexed Jobs. Without those, set LOCKSTEP_ADDRESS to the
// HOST:PORT at which rank 0 is to listen, and LOCKSTEP_RANK and LOCKSTEP_SIZE; or use [WithRendezvous].
//
// Ranks on one machine use plain TCP on loopback. Ranks on several use TLS, for which it is enough that LOCKSTEP_TOKEN holds
// the same long secret in all.
//
// Each rank is connected to rank 0, and to any other from the first message between them. When a rank dies, or is silent
// for the timeout, all the others are told which. It cannot come back: the launcher restarts the job, which resumes from
// its checkpoint.
package tcp

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// Join connects this process to the other ranks that the launcher has started, and returns its transport once all have
// arrived. They may start in any order. Without a launcher, the job has one rank. ctx bounds only this call, and not
// the life of the transport.
//
// If a rank is still missing after the join timeout, the error is DeadlineExceeded and names that rank. A process with
// another job name, attempt, size, protocol version or token is refused at once, and the job goes on waiting for its
// own ranks.
func Join(ctx context.Context, options ...Option) (collective.Transport, error) {
	if ctx == nil {
		return nil, invalid.Argument("the context is nil")
	}
	c, err := configure(options)
	if err != nil {
		return nil, err
	}
	return join(ctx, c, nil)
}

// A roster is rank 0's word that the job begins, or that it does not.
type roster struct {
	Endpoints []endpoint // by rank
	Failure   *failure
}

// join calls announce, if there is one, with the port that rank 0 has taken.
func join(ctx context.Context, c config, announce func(port int) error) (collective.Transport, error) {
	t := newTransport(c)
	var err error
	switch {
	case c.Size == 1:
		return t, nil
	case c.Rank == 0:
		err = t.lead(ctx, announce)
	default:
		err = t.follow(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, t.Close())
	}
	t.running.Go(t.followHub)
	return t, nil
}

// lead is rank 0's part.
func (t *transport) lead(ctx context.Context, announce func(port int) error) error {
	t.Instance = rand.Text()
	if err := t.listen(t.port); err != nil {
		return err
	}
	t.running.Go(t.accept)
	if announce != nil {
		if err := announce(t.listeningPort()); err != nil {
			return err
		}
	}
	err := t.awaitRanks(ctx)
	links, list := t.makeRoster(err)
	body := encode(list)
	if len(body) > maxBody {
		return tensor.Errorf(tensor.ResourceExhausted, "the ranks' addresses take %d bytes, of at most %d; give their certificates shorter names", len(body), maxBody)
	}
	for _, l := range links {
		_ = l.write(l.ctx, rosterFrame, nil, body) // a rank that is lost meanwhile is reported like any other
	}
	return err
}

func (t *transport) awaitRanks(ctx context.Context) error {
	if t.store != "" {
		publishing, stop := context.WithCancel(ctx)
		var publisher sync.WaitGroup
		defer publisher.Wait()
		defer stop()
		publisher.Go(func() { t.publish(publishing) })
	}
	for {
		left, err := t.checkAttendance()
		if left == 0 {
			return err
		}
		select {
		case <-t.changed:
		case <-time.After(left):
		case <-ctx.Done():
			return fmt.Errorf("rank 0 stopped waiting for the others: %w", cancellation.Error(ctx))
		}
	}
}

// checkAttendance returns how much longer to wait. If that is 0, the error says whether all have come.
func (t *transport) checkAttendance() (left time.Duration, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var missing []int
	for rank := 1; rank < t.Size(); rank++ {
		p := &t.peers[rank]
		if p.gone != nil {
			return 0, fmt.Errorf("the job cannot begin, since %w", p.gone)
		}
		if len(p.links) == 0 {
			missing = append(missing, rank)
		}
	}
	left = time.Until(t.deadline)
	switch {
	case missing == nil:
		return 0, nil
	case left > 0:
		return left, nil
	case t.mishap != nil:
		return 0, tensor.Errorf(tensor.DeadlineExceeded, "%s of %d did not join in time; meanwhile, %s", nameRanks(missing), t.Size(), t.mishap.Error())
	}
	return 0, tensor.Errorf(tensor.DeadlineExceeded,
		"%s of %d did not join in time; check that each rank is started and can reach rank 0, which listens at %v, or wait longer", nameRanks(missing), t.Size(), t.listener.Addr())
}

func nameRanks(ranks []int) string {
	const most = 16
	var names []string
	for _, rank := range ranks[:min(len(ranks), most)] {
		names = append(names, strconv.Itoa(rank))
	}
	switch list := strings.Join(names, ", "); {
	case len(ranks) == 1:
		return "rank " + list
	case len(ranks) > most:
		return fmt.Sprintf("ranks %s and %d more", list, len(ranks)-most)
	default:
		return "ranks " + list
	}
}

// makeRoster also returns the links to send it on.
func (t *transport) makeRoster(err error) (links []*link, list roster) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for rank := range t.peers {
		links = append(links, t.peers[rank].links...)
		list.Endpoints = append(list.Endpoints, t.peers[rank].endpoint)
	}
	if err != nil {
		list = roster{Failure: failureOf(err)}
	}
	return links, list
}

// follow is the part of every rank but 0.
func (t *transport) follow(ctx context.Context) error {
	if err := t.listen("0"); err != nil {
		return err
	}
	l, err := t.callLeader(ctx)
	if err != nil {
		return err
	}
	t.update(0, func(p *peer) { p.links = append(p.links, l) })
	t.running.Go(func() { t.serve(0, l) })
	t.running.Go(t.accept)
	// Rank 0 keeps our deadline from here on, since it knows who is missing.
	overdue := time.NewTimer(time.Until(t.deadline.Add(t.Timeout)))
	defer overdue.Stop()
	for {
		over, err := t.checkRoster()
		if over {
			return err
		}
		select {
		case <-t.changed:
		case <-overdue.C:
			return tensor.Errorf(tensor.DeadlineExceeded, "rank 0 did not begin the job in time; look at its log")
		case <-ctx.Done():
			return fmt.Errorf("rank %d stopped waiting for the others: %w", t.Rank(), cancellation.Error(ctx))
		}
	}
}

// callLeader tries until rank 0 admits or refuses this rank. Its name may not resolve yet, and its port may be closed.
func (t *transport) callLeader(ctx context.Context) (*link, error) {
	limited, cancel := context.WithDeadline(ctx, t.deadline)
	defer cancel()
	var last error
	for tries := 0; ; tries++ {
		l, err := t.tryLeader(limited)
		if err == nil {
			return l, nil
		}
		if isFinal(err) {
			return nil, fmt.Errorf("rank %d cannot join rank 0 at %s: %w", t.Rank(), net.JoinHostPort(t.host, t.port), err)
		}
		if last == nil || time.Now().Before(t.deadline) { // a try that the deadline has cut short says less
			last = err
		}
		if !pause(limited, backoff(tries)) {
			break
		}
	}
	if ctx.Err() != nil {
		return nil, fmt.Errorf("rank %d stopped waiting for rank 0: %w", t.Rank(), cancellation.Error(ctx))
	}
	return nil, tensor.Errorf(tensor.DeadlineExceeded, "rank 0 did not let rank %d join within %v (%s); check that it is started and can be reached, or wait longer", t.Rank(), t.joinTimeout, last.Error())
}

func (t *transport) tryLeader(ctx context.Context) (*link, error) {
	if t.store != "" {
		if err := t.lookUp(ctx); err != nil {
			return nil, err
		}
	}
	l, v, err := t.call(ctx, net.JoinHostPort(t.host, t.port), t.host, hello{
		From:     t.identity,
		Endpoint: endpoint{Port: t.listeningPort(), Name: t.security.certifiedName()},
		Patience: time.Until(t.deadline),
	})
	if err != nil {
		return nil, err
	}
	t.Instance = v.Instance
	return l, nil
}

func (t *transport) takeRoster(list roster) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.roster != nil || list.Failure == nil && len(list.Endpoints) != t.Size() {
		return errUnreadable
	}
	t.roster = &list
	for rank, at := range list.Endpoints {
		t.peers[rank].endpoint = at
	}
	ccl.Signal(t.changed)
	return nil
}

func (t *transport) checkRoster() (over bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.roster != nil {
		return true, t.roster.Failure.err()
	}
	if gone := t.peers[0].gone; gone != nil {
		return true, fmt.Errorf("the job cannot begin, since %w", gone)
	}
	return false, nil
}
