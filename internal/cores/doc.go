// Package cores spreads large kernels over the cores that are idle.
//
// Work is cut into independent parts, so who does which changes no result. Three kinds of goroutines do them: the owner,
// which never waits while a part is untaken; helpers, which a step's [Team] starts on demand; and any that are spinning
// for something else. Go's scheduler decides what is idle: a helper for which there is no core takes no part.
//
// Waits here are on mutexes. A channel or a WaitGroup would not do, since a part may be done outside its owner's
// testing/synctest bubble.
package cores
