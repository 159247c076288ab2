// Package client makes workers' devices usable like local ones. A [Cluster] has a connection for each task. A device
// turns its calls into requests on a lane of that connection, and returns before the worker has run them.
//
// Locks are taken in this order, and never two of one row:
//
//	Cluster.updating
//	device.mu; only a replica that moves its values takes a second, of a device that nothing else can reach
//	Cluster.mu, connection.graphsMu, group.mu
//	connection.mu, the mailbox.Router's
//
// An outbox may be used under any of them.
package client
