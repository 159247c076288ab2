// Package mailbox lets the members of a collective meet when they are in several processes. A [Mailbox] is a
// collective.Transport whose messages, the protocol's letters, share a client's streams with those of its other steps;
// a [Router] hands each letter that arrives to its mailbox.
package mailbox
