package images

import (
	"bytes"
	"errors"
	"image"
	"image/jpeg"
	"image/png"
	"io"
	"os"
	"syscall"

	"github.com/lockstep/lockstep/tensor"
)

// A header is what is known of an image before it is decoded.
type header struct {
	stored      size
	orientation orientation
	decode      func(io.Reader) (image.Image, error)
}

func (h header) upright() size {
	if h.orientation.transposes {
		return size{h.stored.width, h.stored.height}
	}
	return h.stored
}

// read loads a file of the size that it was listed with, and checks its header. The content decides the format, since files in
// data sets often have the extension of the other.
func (w *workspace) read(path string, listed int64) (h header, err error) {
	if err := w.readFile(path, listed); err != nil {
		return h, err
	}
	var config image.Config
	switch content := w.content; {
	case bytes.HasPrefix(content, []byte("\x89PNG")):
		h.decode = png.Decode
		config, err = png.DecodeConfig(bytes.NewReader(content))
	case bytes.HasPrefix(content, []byte("\xff\xd8")):
		h.decode, h.orientation = jpeg.Decode, orientationOf(content)
		config, err = jpeg.DecodeConfig(bytes.NewReader(content))
	default:
		return h, tensor.Errorf(tensor.DataLoss, "the file is neither PNG nor JPEG, but begins with %.24q; convert it, get a sound copy, or move it away", content)
	}
	if err == nil && (config.Height == 0 || config.Width == 0) {
		err = errors.New("it has no pixels")
	}
	if err != nil {
		return h, undecodable(err)
	}
	h.stored = size{config.Height, config.Width}
	return h, h.stored.check()
}

func (w *workspace) readFile(path string, listed int64) error {
	limit := 8 * pixelLimit() // of four channels of 16 bits
	if listed > limit {
		return tensor.Errorf(tensor.ResourceExhausted, "the file has %d bytes, and the limit is %d; use a smaller image", listed, limit)
	}
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // the flag saves package os four system calls
	if err != nil {
		return cannotRead(err)
	}
	defer file.Close() //nolint:errcheck // it was only read
	w.content = resized(w.content, int(listed)+1)
	n, err := io.ReadAtLeast(file, w.content, int(listed))
	w.content = w.content[:n]
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		return cannotRead(err)
	}
	if int64(n) != listed {
		return tensor.Errorf(tensor.FailedPrecondition, "the file has changed since its folder was listed; leave the files alone while they are in use")
	}
	return nil
}

// decode makes the file that was read the current picture.
func (w *workspace) decode(h header, channels int) error {
	decoded, err := h.decode(bytes.NewReader(w.content))
	if err != nil {
		return undecodable(err)
	}
	w.convert(decoded, channels)
	if h.orientation.transposes {
		w.transpose()
	}
	if h.orientation.flipsHorizontally {
		w.flipHorizontally()
	}
	if h.orientation.flipsVertically {
		w.flipVertically()
	}
	return nil
}

func undecodable(err error) error {
	if errors.As(err, new(jpeg.UnsupportedError)) || errors.As(err, new(png.UnsupportedError)) {
		return tensor.Errorf(tensor.Unimplemented, "the image cannot be decoded (%w); save it again as a plain PNG or JPEG, or move it away", err)
	}
	return tensor.Errorf(tensor.DataLoss, "the image is damaged or truncated (%w); get a sound copy, or move it away", err)
}
