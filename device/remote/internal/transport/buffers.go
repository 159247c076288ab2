package transport

import (
	"sync"

	"github.com/lockstep/lockstep/collective"
)

// buffers reuses the memory of large letters. It is a pool as gRPC wants one, so that what has been sent comes back.
var buffers = &bufferPool{}

type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Get(length int) *[]byte {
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

func (p *bufferPool) Put(data *[]byte) {
	if cap(*data) == collective.MaxMessage {
		p.pool.Put(data)
	}
}

// GetBuffer returns memory for a letter's data. It may hold what an earlier letter did.
func GetBuffer(length int) []byte { return *buffers.Get(length) }

// PutBuffer takes back the data of a letter that has been read.
func PutBuffer(data *[]byte) { buffers.Put(data) }
