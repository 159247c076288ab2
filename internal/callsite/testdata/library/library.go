// Package library gives tests frames that count as the library's, which those of a test file do not.
package library

// Recovering runs body, and calls find while its panic is under way.
func Recovering(body func(), find func() string) (line string) {
	defer func() {
		line = find()
		_ = recover()
	}()
	body()
	return ""
}

// Nested calls find below so many frames.
//
//go:noinline
func Nested(depth int, find func() string) string {
	if depth == 0 {
		return find()
	}
	return Nested(depth-1, find)
}

// Apart calls find on a new goroutine.
func Apart(find func() string) string {
	found := make(chan string)
	go func() { found <- find() }()
	return <-found
}
