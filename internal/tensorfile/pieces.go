package tensorfile

import (
	"encoding/binary"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// Pieces reads one tensor, and gives take its elements in order, as vectors of its entry's DType. Each comes with the
// position of its first element, and lasts only until take returns.
type Pieces func(take func(start int, piece *tensor.Tensor)) error

// pieceSize is the most bytes of a piece. It is small enough to stay in a core's cache.
const pieceSize = 128 << 10

// pieces reads the tensor at which the source stands. If the file is too short, the error says that it needs expected bytes.
func (s *source) pieces(e Entry, expected int64) Pieces {
	return func(take func(int, *tensor.Tensor)) error {
		if s.room == nil {
			s.room = memory.New(2 * pieceSize)
		}
		length, most := e.Shape.Len(), pieceSize/e.DType.Size()
		for start := 0; start < length; start += most {
			piece, err := s.piece(e, min(most, length-start), expected)
			if err != nil {
				return err
			}
			take(start, piece)
		}
		return nil
	}
}

func (s *source) piece(e Entry, length int, expected int64) (*tensor.Tensor, error) {
	data := s.room[:length*e.DType.Size()]
	stored := data
	if e.Foreign != "" {
		stored = s.room[pieceSize:][:length]
	}
	if err := s.fill(stored, expected); err != nil {
		return nil, err
	}
	if e.Foreign != "" {
		widenFloat8(float8s[e.Foreign], data, stored)
	}
	return decoded(e.DType, tensor.Shape{length}, data, binary.LittleEndian)
}
