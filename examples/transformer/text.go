package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"unicode/utf16"
	"unicode/utf8"
)

// A text is a file's characters, each as its index in the alphabet.
type text struct {
	alphabet []rune
	codes    []int32
}

// decode takes UTF-8, UTF-16 with a byte order mark, and anything else as Latin-1.
func decode(data []byte) []rune {
	for mark, order := range map[string]binary.ByteOrder{"\xff\xfe": binary.LittleEndian, "\xfe\xff": binary.BigEndian} {
		if rest, marked := bytes.CutPrefix(data, []byte(mark)); marked {
			units := make([]uint16, len(rest)/2)
			for i := range units {
				units[i] = order.Uint16(rest[2*i:])
			}
			return utf16.Decode(units)
		}
	}
	if utf8.Valid(data) {
		return bytes.Runes(bytes.TrimPrefix(data, []byte("\ufeff")))
	}
	characters := make([]rune, len(data))
	for i, b := range data {
		characters[i] = rune(b)
	}
	return characters
}

func newText(data []byte) (*text, error) {
	t, codes := &text{}, map[rune]int32{}
	for _, character := range decode(data) {
		if _, seen := codes[character]; !seen {
			codes[character], t.alphabet = int32(len(t.alphabet)), append(t.alphabet, character)
		}
		t.codes = append(t.codes, codes[character])
	}
	if len(t.codes) < 2 {
		return nil, errors.New("the text has fewer than two characters; give a longer one")
	}
	return t, nil
}

// excerpts reads random stretches of a text without end, each with the same stretch one character on.
type excerpts struct {
	*text
	random *rand.Rand
}

func (e excerpts) Read(context.Context) ([]any, error) {
	length := min(window, len(e.codes)-1)
	start := e.random.IntN(len(e.codes) - length)
	return []any{e.codes[start:][:length], e.codes[start+1:][:length]}, nil
}
