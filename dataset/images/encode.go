package images

import (
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// An encoder turns pictures into tensors. It has the value of each byte in each channel, in one of the two types.
type encoder struct {
	channels      int
	channelsFirst bool
	floats        [][256]float32
	bytes         [][256]uint8
}

func newEncoder(config Config) (*encoder, error) {
	e := &encoder{channels: 3, channelsFirst: config.ChannelsFirst}
	if config.Gray {
		e.channels = 1
	}
	if config.Uint8 {
		if len(config.Mean)+len(config.Deviation) > 0 {
			return nil, invalid.Argument("uint8 images cannot be normalized; leave out the mean and the deviation, or take float32")
		}
		e.bytes = make([][256]uint8, e.channels)
		for channel := range e.bytes {
			for value := range 256 {
				e.bytes[channel][value] = uint8(value)
			}
		}
		return e, nil
	}
	for _, numbers := range [][]float64{config.Mean, config.Deviation} {
		if len(numbers) > 1 && len(numbers) != e.channels {
			return nil, invalid.Argument("%v has %d numbers for normalizing %d channels; give one for each, or one for all", numbers, len(numbers), e.channels)
		}
	}
	e.floats = make([][256]float32, e.channels)
	for channel := range e.floats {
		mean, deviation := ofChannel(config.Mean, channel, 0), ofChannel(config.Deviation, channel, 1)
		isSound := mean >= 0 && mean <= 1 && deviation > 1.0/math.MaxFloat32 && deviation <= 1
		if !isSound {
			return nil, invalid.Argument("channel %d has the mean %v and the deviation %v, but its values go from 0 to 1; give numbers in that range, and a deviation above 0",
				channel, mean, deviation)
		}
		for value := range 256 {
			e.floats[channel][value] = (float32(float32(value)/255) - mean) / deviation
		}
	}
	return e, nil
}

func ofChannel(numbers []float64, channel int, otherwise float32) float32 {
	if len(numbers) == 0 {
		return otherwise
	}
	return float32(numbers[channel%len(numbers)])
}

func (e *encoder) shape(s size) tensor.Shape {
	if e.channelsFirst {
		return tensor.Shape{e.channels, s.height, s.width}
	}
	return tensor.Shape{s.height, s.width, e.channels}
}

func (e *encoder) encode(p picture) (*tensor.Tensor, error) {
	if e.bytes != nil {
		return lookUp(e, p, tensor.Uint8, e.bytes)
	}
	return lookUp(e, p, tensor.Float32, e.floats)
}

func lookUp[T uint8 | float32](e *encoder, p picture, dtype tensor.DType, tables [][256]T) (*tensor.Tensor, error) {
	t, err := tensor.Zeros(dtype, e.shape(p.size)...)
	if err != nil {
		return nil, err
	}
	values, err := tensor.View[T](t)
	if err != nil {
		return nil, err
	}
	for channel := range tables {
		table, to, step := &tables[channel], channel, p.channels
		if e.channelsFirst {
			to, step = channel*p.height*p.width, 1
		}
		for from := channel; from < len(p.pixels); from += p.channels {
			values[to] = table[p.pixels[from]]
			to += step
		}
	}
	return t, nil
}
