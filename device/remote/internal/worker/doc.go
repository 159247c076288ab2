// Package worker serves devices to clients. Each client's stream is a session, which holds its lanes, values, graphs
// and links to other workers, and frees them when the stream ends.
//
// Locks are taken in this order, and never two of one row:
//
//	Worker.mu, session.mu
//	a mailbox.Router's, publishedStore.mu
//	graphCache.mu, which reserving memory may take
//
// An outbox may be used under any of them.
package worker
