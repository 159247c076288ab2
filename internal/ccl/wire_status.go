package ccl

import (
	"context"
	"encoding/json"
	"time"
)

// queryTimeout bounds the wait for the other members' answers.
const queryTimeout = time.Second

type reply struct {
	Status
	Entered bool `json:"entered"` // the round that was asked about
}

func (e *endpoint) report(ctx context.Context) Report {
	report, _ := e.query(ctx, rootGroup, 0)
	return report
}

// query asks every member what it is doing, and whether it has entered a round of a group.
func (e *endpoint) query(ctx context.Context, group groupID, round uint64) (report Report, entered []bool) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	report, entered = make(Report, e.size), make([]bool, e.size)
	replies, awaited := make(chan reply, e.size), e.size-1
	e.mu.Lock()
	e.lastQuery++
	query := header{typ: msgQuery, group: group, round: round, value: e.lastQuery}
	e.queries[query.value] = replies
	for rank := range report {
		report[rank] = Status{Rank: rank, Gone: "does not answer"}
		if why, gone := e.peers.whyGone(rank); gone && rank != e.member.rank {
			report[rank].Gone = why.status
			awaited--
		}
	}
	e.mu.Unlock()
	report[e.member.rank], entered[e.member.rank] = e.member.status(), true
	if e.ctx.Err() != nil {
		cancel()
	} else {
		e.notify(ctx, e.ranks, query, nil)
	}
	for ; awaited > 0 && (ctx.Err() == nil || len(replies) > 0); awaited-- {
		select {
		case r := <-replies:
			report[r.Rank], entered[r.Rank] = r.Status, r.Entered
		case <-ctx.Done():
			awaited++
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.queries, query.value)
	return report, entered
}

func (e *endpoint) handleQuery(to int, query message) error {
	r := reply{Status: e.member.status()}
	e.mu.Lock()
	in := e.inboxes[query.group]
	r.Entered = in != nil && in.entered > query.round
	e.mu.Unlock()
	payload, err := json.Marshal(r)
	if err == nil && len(payload) <= MaxPayload {
		e.notify(e.ctx, []int{to}, header{typ: msgReply, value: query.value}, payload)
	}
	return err
}

func (e *endpoint) handleReply(from int, m message) {
	var r reply
	if json.Unmarshal(m.payload, &r) != nil {
		return
	}
	r.Rank = from
	e.mu.Lock()
	defer e.mu.Unlock()
	select {
	case e.queries[m.value] <- r:
	default: // nobody is listening any more
	}
}
