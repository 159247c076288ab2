package worker

import (
	"context"
	"flag"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote/internal/client"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/machine"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

// patience only guards against hangs.
const patience = 5 * time.Minute

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func testConfig(memoryLimit int64) Config {
	return Config{Transport: transport.Config{Timeout: patience}, MemoryLimit: memoryLimit, MaxClients: 1}
}

func requests(text string) *protocol.Requests {
	all := &protocol.Requests{}
	kit.Must(0, prototext.Unmarshal([]byte(text), all))
	return all
}

const (
	opening = `all {lane: 1 open {replicas: 1}}
		all {lane: 1 upload {id: 2 type {dtype: "int8" shapes {lengths: 2}}}} all {lane: 1 chunk {id: 2 data: "ab"}}`
	closing = `all {lane: 1 ticket: 9 wait {}}`
	vector  = `{dtype: "int8" shapes {lengths: 2}}`
)

// converse gives a worker one client's requests, and returns the first failure that it reports. Once that client has
// gone, the worker must hold nothing of its.
func converse(t *testing.T, all *protocol.Requests) (failure error) {
	served := cpu.New(0, cpu.WithMemoryLimit(32<<20))
	w := kit.Must(New([]customdevice.Device{served}, testConfig(16<<20)))
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	for _, r := range all.All {
		for _, place := range r.GetJoin().GetPlaces() {
			place.Address = "" // nothing is dialled
		}
	}
	hello := &protocol.Hello{Version: wire.Version, Identity: []byte("client"), TimeoutNanos: int64(patience), Redefines: true}
	batches, failures := make(chan *protocol.Requests, 2), make(chan error, 1)
	batches <- &protocol.Requests{All: []*protocol.Request{{Kind: &protocol.Request_Hello{Hello: hello}}}}
	batches <- all
	if !slices.ContainsFunc(all.All, func(r *protocol.Request) bool { return r.GetJoin() != nil }) && all.All[len(all.All)-1].GetTicket() != 9 {
		time.AfterFunc(time.Millisecond, cancel)
	}
	if fuzzing := flag.Lookup("test.fuzz").Value.String() != ""; fuzzing {
		time.AfterFunc(20*time.Millisecond, cancel)
	}
	err := w.newSession(ctx).serve(func() (*protocol.Requests, error) {
		select {
		case batch := <-batches:
			return batch, nil
		case <-ctx.Done():
			return nil, io.EOF
		}
	}, func(replies *protocol.Replies) error {
		for _, r := range replies.All {
			if r.Ticket == 9 {
				failures <- wire.DecodeFailure(r.Failure, customdevice.Name{}, nil)
				return io.EOF
			}
		}
		return nil
	})
	select {
	case failure = <-failures:
	default:
		failure = err
	}
	for name := range w.published.values {
		kit.OK(t, w.published.withdraw(name))
	}
	if tensor.CodeOf(err) == tensor.Internal || served.Memory().InUse != 0 || w.memory.used.Load() != 0 {
		t.Errorf("the session ended with %v, and left %d and %d bytes", err, served.Memory().InUse, w.memory.used.Load())
	}
	kit.OK(t, w.closeDevices())
	return failure
}

var conversations = map[string]string{
	"":                           `all {lane: 1 execute {op: "Neg" operands: 2 results {id: 3 type ` + vector + `}}}`,
	"has no value 7":             `all {lane: 1 execute {op: "Neg" operands: 7 results {id: 3 type ` + vector + `}}}`,
	"results are said to be":     `all {lane: 1 execute {op: "Neg" operands: 2 results {id: 3 type {dtype: "int8" shapes {lengths: 999}}}}}`,
	"no op is named":             `all {lane: 1 execute {op: "Frobnicate"}}`,
	"takes the attributes":       `all {lane: 1 execute {op: "Sum" operands: 2 attrs {key: "axes" value {text: "0"}}}}`,
	"exists already":             `all {lane: 1 upload {id: 2 type ` + vector + `}}`,
	"negative length":            `all {lane: 1 upload {id: 3 type {dtype: "int8" shapes {lengths: -1}}}}`,
	"cannot hold":                `all {lane: 1 upload {id: 3 type {dtype: "int8" shapes {lengths: 1000000000000}}}}`,
	"goes past its upload":       `all {lane: 1 chunk {data: "c"}}`,
	"is not open":                `all {lane: 5 flush {}}`,
	"needs one of the 1 devices": `all {lane: 5 open {device: 1 replicas: 1}}`,
	"a member for each":          `all {lane: 1 join {id: 1 members: 0 members: 0 places {identity: "other"}}}`,
	"neither an input nor": `all {define {id: 4 replicas: 1 inputs ` + vector + ` nodes {op: "Neg" operands: 5} outputs: 1}}
		all {lane: 1 execute {op: "Call" operands: 2 attrs {key: "graph" value {graph {graph: 4}}} results {id: 3 type ` + vector + `}}}`,
	"the replicas sent": `all {lane: 1 join {id: 1 members: 0 timeout_nanos: 1000000000 places {identity: "client"}}}
		all {lane: 1 execute {op: "AllGather" operands: 2 results {id: 3 type {dtype: "int8" shapes {lengths: 999}}}}}`,
	"a lane joins one group": `all {lane: 1 join {id: 1 by_place: true members: 0 timeout_nanos: 1 places {identity: "client"}}}
		all {lane: 1 join {id: 2 by_place: true members: 0 timeout_nanos: 1 places {identity: "client"}}}`,
	"each at least once":   `all {lane: 1 join {id: 1 by_place: true members: 0 timeout_nanos: 1 places {identity: "client"} places {identity: "client"}}}`,
	"step is over":         `all {lane: 1 join {id: 1 by_place: true}}`,
	"does not move values": `all {lane: 1 execute {op: "Transfer" operands: 2}}`,
}

func TestAWorkerChecksEveryMessage(t *testing.T) {
	t.Parallel()
	for want, text := range conversations {
		if err := converse(t, requests(opening+text+closing)); (err == nil) != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// A client of the first release does not count its lanes.
func TestALaneBeyondTheLimitIsRefusedAlone(t *testing.T) {
	t.Parallel()
	var text strings.Builder
	for lane := 1; lane <= wire.MaxLanes+1; lane++ {
		fmt.Fprintf(&text, "all {lane: %d open {replicas: 1}}", lane)
	}
	text.WriteString(`all {lane: 1025 upload {id: 2 type ` + vector + `}} all {lane: 1025 chunk {id: 2 data: "ab"}} all {free: 2}`)
	kit.Error(t, converse(t, requests(text.String()+`all {lane: 1025 ticket: 9 wait {}}`)), tensor.ResourceExhausted, "1024 lanes")
	kit.OK(t, converse(t, requests(text.String()+`all {lane: 1025 wait {}} all {ticket: 9 ping {}}`)))
}

func FuzzSession(f *testing.F) {
	for _, text := range conversations {
		f.Add(kit.Must(proto.Marshal(requests(opening + text + closing))))
	}
	f.Add(kit.Must(proto.Marshal(requests(opening + `all {lane: 1 execute {op: "remote.Publish" operands: 2 attrs {key: "name" value {text: "a"}}}}
		all {describe: "a"} all {withdraw: "a"} all {letter {group: 1 data: "x"}} all {free: 2} all {forget: 1} all {lane: 1 download: 2} all {lane: 1 cancel {}}`))))
	f.Add(kit.Must(proto.Marshal(requests(opening + `all {define {id: 4 replicas: 0}}
		all {lane: 1 execute {op: "Call" operands: 2 attrs {key: "graph" value {graph {graph: 4}}} results {id: 3 type ` + vector + `}}}
		all {forget: 4} all {redefine {id: 4 replicas: 1 inputs ` + vector + ` nodes {op: "Neg" operands: 0} outputs: 1}}` + closing))))
	f.Fuzz(func(t *testing.T, data []byte) {
		if all := (&protocol.Requests{}); proto.Unmarshal(data, all) == nil && len(all.All) > 0 {
			_ = converse(t, all) // any refusal will do
		}
	})
}

// The members are on three workers, and their letters take the links between those.
func TestTheTransportBetweenWorkersPassesTheSuite(t *testing.T) {
	t.Parallel()
	config := testConfig(machine.Memory() / 2)
	var workers []*Worker
	var addresses []string
	for i := range 3 {
		workers = append(workers, kit.Must(New(cpu.Devices(1), config)))
		workers[i].Start(kit.Must(config.Transport.Listen("127.0.0.1:0")))
		t.Cleanup(func() { kit.OK(t, workers[i].Close()) })
		addresses = append(addresses, workers[i].Address())
	}
	cluster := kit.Must(client.Connect(t.Context(), map[string][]string{"worker": addresses}, client.Config{Transport: config.Transport}))
	t.Cleanup(func() { kit.OK(t, cluster.Close()) })
	group := &protocol.Group{}
	for _, w := range workers {
		group.Places = append(group.Places, &protocol.Place{Address: w.Address(), Identity: []byte(w.identity)})
	}
	kit.OK(t, testutil.TestTransport(t.Context(), func(size int) (transports []collective.Transport, _ error) {
		group = &protocol.Group{Id: group.Id + 1, Places: group.Places}
		for rank := range size {
			group.Members = append(group.Members, uint32(rank%len(workers)))
		}
		for rank, place := range group.Members {
			workers[place].mu.Lock()
			s := slices.Collect(maps.Values(workers[place].sessions))[0][0] // of its only client
			workers[place].mu.Unlock()
			transports = append(transports, kit.Must(s.openMailbox(group, rank, 0)))
		}
		return transports, nil
	}))
}

func TestAMessageOfTooManyFieldsEndsTheSession(t *testing.T) {
	t.Parallel()
	kit.Error(t, converse(t, &protocol.Requests{All: append([]*protocol.Request{transport.Oversized}, requests(closing).All...)}), tensor.ResourceExhausted)
}
