// Package bridge carries what one public package needs of another, and users must not be able to name. A package fills
// in its variable from its bridge.go, and each client asserts the methods that it expects when it is initialized.
package bridge

// These are set by collective, customdevice, ops and variable.
var (
	Collective any
	Devices    any
	Ops        any
	Variables  any
)
