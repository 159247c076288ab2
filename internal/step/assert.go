package step

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// AssertBelow fails the step with the message unless all the integers are at least 0 and below the limit. The op that takes
// them as indices would fail too, but the user has not called that.
func (s *Scope) AssertBelow(integers Handle, limit int, message string) {
	if s.Device() == nil {
		s = s.On(integers.Device())
	}
	wrapped := s.cast(integers, tensor.Uint64) // in which a negative one is beyond any limit
	within := s.apply("Less", nil, wrapped, s.scalar(tensor.Uint64, float64(limit)))
	s.Issue(nil, "Assert", customdevice.Attrs{"message": message}, []Handle{within})
}
