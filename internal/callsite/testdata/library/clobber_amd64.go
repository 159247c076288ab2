package library

// Clobbering calls find from assembly that has put base plus the given multiple of its frame pointer in that register.
func Clobbering(base, multiple uintptr, find func() string) (line string) {
	clobber(base, multiple, &find, &line)
	return line
}

func clobber(base, multiple uintptr, find *func() string, line *string)

func call(find *func() string, line *string) { *line = (*find)() }
