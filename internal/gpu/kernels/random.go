package kernels

import (
	"math"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/invalid"
)

// keyLength is that of a key without offsets, and blockValues how many values one thread draws.
const keyLength, blockValues = 3, 4

func (l *Launcher) draw(out, key Array, normal bool, offset, offsetAt int) {
	if out.Len() > 0 {
		l.each(out.Len()/blockValues+2, variant{kernel: "random", dtype: out.DType}, arguments{
			"out": out, "key": key, "length": out.Len(), "offset": offset, "offset_at": offsetAt, "normal": normal,
		})
	}
}

func random(normal bool) func(*Launcher, call) {
	return func(l *Launcher, c call) {
		offset, err := catalog.RandomOffset(l.site, c.attrs)
		l.fail(err)
		l.draw(c.out[0], c.in[0], normal, offset, 0)
	}
}

func randomAt(l *Launcher, c call) {
	key, own := c.in[0], keyLength+l.site.Replica
	if offsets := key.Len() - keyLength; offsets != l.site.Replicas {
		l.fail(invalid.Argument("the key's %d offsets must give each of the %d replicas a position", offsets, l.site.Replicas))
		return
	}
	l.check(key.from(own).as(), false, math.MaxInt-max(c.out[0].Len()-1, 0), func(_ int, offset int64) error {
		return invalid.Argument("the offset %d is too large to be a position; count from the start of the batch", uint64(offset))
	})
	l.draw(c.out[0], key, c.attrs.Bool("normal"), 0, own)
}
