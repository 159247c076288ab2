package ccl

import (
	"context"
	"encoding/json"
	"time"
)

// surveyTimeout bounds the wait for the other members' answers.
const surveyTimeout = time.Second

type reply struct {
	Status
	Entered bool `json:"entered"` // the round that was asked about
}

func (e *endpoint) report(ctx context.Context) Report {
	report, _ := e.survey(ctx, rootGroup, 0)
	return report
}

// survey asks every member what it is doing, and whether it has entered a round of a group.
func (e *endpoint) survey(ctx context.Context, group groupID, round uint64) (report Report, entered []bool) {
	ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
	defer cancel()
	report, entered = make(Report, e.size), make([]bool, e.size)
	replies, awaited := make(chan reply, e.size), e.size-1
	e.mu.Lock()
	e.asked++
	question := header{purpose: forQuestion, group: group, round: round, value: e.asked}
	e.questions[question.value] = replies
	for rank := range report {
		report[rank] = Status{Rank: rank, Gone: "does not answer"}
		if why, gone := e.roster.whyGone(rank); gone && rank != e.member.rank {
			report[rank].Gone = why.status
			awaited--
		}
	}
	e.mu.Unlock()
	report[e.member.rank], entered[e.member.rank] = e.member.status(), true
	if e.ctx.Err() != nil {
		cancel()
	} else {
		e.notify(ctx, e.ranks, question, nil)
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
	delete(e.questions, question.value)
	return report, entered
}

func (e *endpoint) answer(to int, question message) {
	r := reply{Status: e.member.status()}
	e.mu.Lock()
	in := e.inboxes[question.group]
	r.Entered = in != nil && in.entered > question.round
	e.mu.Unlock()
	if payload, err := json.Marshal(r); err == nil && len(payload) <= maxPayload {
		e.notify(e.ctx, []int{to}, header{purpose: forAnswer, value: question.value}, payload)
	}
}

func (e *endpoint) hear(from int, answer message) {
	var r reply
	if json.Unmarshal(answer.payload, &r) != nil {
		return
	}
	r.Rank = from
	e.mu.Lock()
	defer e.mu.Unlock()
	select {
	case e.questions[answer.value] <- r:
	default: // nobody is listening any more
	}
}
