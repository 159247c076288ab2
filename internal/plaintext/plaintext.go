// Package plaintext keeps users' text harmless in what we print.
package plaintext

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// Of quotes text that could break a line or a table, or steer a terminal.
func Of(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return text
	}
	return strconv.Quote(text)
}
