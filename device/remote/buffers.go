package remote

import (
	"sync"

	"github.com/lockstep/lockstep/collective"
)

// envelopes reuses the memory of large letters, which is not cleared.
var envelopes = &envelopePool{}

type envelopePool struct{ pool sync.Pool }

func (p *envelopePool) Get(length int) *[]byte {
	if length < collective.MaxMessage/8 {
		return new(make([]byte, length))
	}
	data, ok := p.pool.Get().(*[]byte)
	if !ok {
		data = new(make([]byte, collective.MaxMessage))
	}
	*data = (*data)[:length]
	return data
}

func (p *envelopePool) Put(data *[]byte) {
	if cap(*data) == collective.MaxMessage {
		p.pool.Put(data)
	}
}
