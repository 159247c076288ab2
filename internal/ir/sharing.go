package ir

// Sharing says that a fallback's caller frees every buffer through a fallback, so that a view can be the buffer itself.
// It is embedded in a fallback, to whose methods it adds none.
type Sharing bool

func (s *Sharing) allow() { *s = true }

// AllowSharing says so of a fallback that is not yet in use.
func AllowSharing(fallback interface{ allow() }) { fallback.allow() }
