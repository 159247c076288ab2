package images

import (
	"bytes"
	"encoding/binary"
)

// An orientation is the steps, in this order, that turn a stored image upright.
type orientation struct{ transposes, flipsHorizontally, flipsVertically bool }

// orientations are those of EXIF, by number.
var orientations = map[uint16]orientation{
	2: {false, true, false},
	3: {false, true, true},
	4: {false, false, true},
	5: {true, false, false},
	6: {true, true, false},
	7: {true, true, true},
	8: {true, false, true},
}

// orientationOf returns a JPEG file's. As in image viewers, EXIF data that makes no sense leaves the image as it is stored.
func orientationOf(jpeg []byte) orientation {
	const app1, startOfScan = 0xe1, 0xda
	for rest := jpeg[2:]; len(rest) >= 4 && rest[0] == 0xff && rest[1] != startOfScan; {
		end := 2 + int(binary.BigEndian.Uint16(rest[2:]))
		if end < 4 || end > len(rest) {
			break
		}
		tiff, isEXIF := bytes.CutPrefix(rest[4:end], []byte("Exif\x00\x00"))
		if rest[1] == app1 && isEXIF {
			return orientations[orientationTag(tiff)]
		}
		rest = rest[end:]
	}
	return orientation{}
}

// orientationTag returns that tag's value in the first directory of TIFF data, or 0.
func orientationTag(tiff []byte) uint16 {
	const headerSize, entrySize, tag = 8, 12, 0x0112
	if len(tiff) < headerSize {
		return 0
	}
	var order binary.ByteOrder = binary.BigEndian
	if tiff[0] == 'I' {
		order = binary.LittleEndian
	}
	directory := int64(order.Uint32(tiff[4:]))
	if directory+2 > int64(len(tiff)) {
		return 0
	}
	entries := tiff[directory+2:]
	for range min(int(order.Uint16(tiff[directory:])), len(entries)/entrySize) {
		if order.Uint16(entries) == tag {
			return order.Uint16(entries[8:])
		}
		entries = entries[entrySize:]
	}
	return 0
}
