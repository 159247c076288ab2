//go:build !linux

package testkit

import "errors"

func setUlimit(string, int) error { return errors.ErrUnsupported }
