package main

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
)

// A byteSize is a flag such as 4096, 4K or 1.5MiB. Every unit is a power of 1,024, as in nccl-tests.
type byteSize int

var byteSizeSyntax = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?$`)

var byteUnits = map[string]float64{"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}

func (b *byteSize) Set(text string) error {
	match := byteSizeSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if match == nil {
		return errors.New("it must be a number of bytes, such as 4096, 4K, 16MiB or 1G")
	}
	number, err := strconv.ParseFloat(match[1], 64)
	bytes := number * byteUnits[match[2]]
	switch {
	case err != nil || bytes > math.MaxInt/4: // which leaves room for rounding up
		return errors.New("no machine has so much memory; give a smaller size")
	case bytes < 1:
		return errors.New("it must be at least 1 byte")
	}
	*b = byteSize(bytes)
	return nil
}

func (b *byteSize) String() string { return strconv.Itoa(int(*b)) }

func (*byteSize) Type() string { return "size" }

// memberCounts is a flag such as 2,4,8. If it is given again, it adds to the list.
type memberCounts []int

func (m *memberCounts) Set(text string) error {
	for field := range strings.SplitSeq(text, ",") {
		count, err := strconv.Atoi(strings.TrimSpace(field))
		if err != nil || count < 1 {
			return errors.New("it must be counts of at least 1, such as 2,4,8")
		}
		*m = append(*m, count)
	}
	return nil
}

func (m *memberCounts) String() string {
	var fields []string
	for _, count := range *m {
		fields = append(fields, strconv.Itoa(count))
	}
	return strings.Join(fields, ",")
}

func (*memberCounts) Type() string { return "counts" }

// or returns a single count if the flag is not given.
func (m *memberCounts) or(count int) []int {
	if len(*m) == 0 {
		return []int{count}
	}
	return *m
}
