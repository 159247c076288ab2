// Package ragged pads sequences of different lengths to one.
package ragged

import "slices"

// Pad spreads out the sequences that lie without gaps at the start of data, so that they divide all of it into equal rows.
// The lengths count positions of the given size. The rest of each row is filled with copies of element.
func Pad(data []byte, lengths []int, size int, element []byte) {
	end := 0
	for _, length := range lengths {
		end += length * size
	}
	for i, length := range slices.Backward(lengths) { // so that no row lands on one that has yet to move
		rowSize := len(data) / len(lengths)
		row, start := data[i*rowSize:][:rowSize], end-length*size
		fill(row[copy(row, data[start:end]):], element)
		end = start
	}
}

func fill(data, element []byte) {
	for done := copy(data, element); done < len(data); {
		done += copy(data[done:], data[:done])
	}
}
