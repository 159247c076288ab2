// Package option applies functional options.
package option

// Apply calls each option in order. A nil one does nothing.
func Apply[Settings any, Option ~func(Settings)](settings Settings, options []Option) {
	for _, option := range options {
		if option != nil {
			option(settings)
		}
	}
}
