package images

import (
	"image"
	"image/color"
)

// convert makes a decoded image the current picture, in RGB or gray. Its bounds begin at 0, as those of both decoders do.
func (w *workspace) convert(decoded image.Image, channels int) {
	p := &w.current
	p.reset(size{decoded.Bounds().Dy(), decoded.Bounds().Dx()}, 3)
	switch m := decoded.(type) {
	case *image.YCbCr:
		w.convertYCbCr(m)
	case *image.Gray:
		p.pick(m.Pix, m.Stride, 1, 0)
	case *image.Gray16:
		p.pick(m.Pix, m.Stride, 2, 0)
	case *image.RGBA: // which the decoders give only for opaque images
		p.pick(m.Pix, m.Stride, 4, 1)
	case *image.NRGBA:
		p.pick(m.Pix, m.Stride, 4, 1)
	case *image.RGBA64:
		p.pick(m.Pix, m.Stride, 8, 2)
	case *image.NRGBA64:
		p.pick(m.Pix, m.Stride, 8, 2)
	default: // a palette, or CMYK
		for y := range p.height {
			row := p.row(y)
			for x := range p.width {
				c := color.NRGBAModel.Convert(m.At(x, y)).(color.NRGBA)
				row[3*x], row[3*x+1], row[3*x+2] = c.R, c.G, c.B
			}
		}
	}
	if channels == 1 {
		for i := range p.height * p.width {
			rgb := p.pixels[3*i:][:3]
			p.pixels[i], _, _ = color.RGBToYCbCr(rgb[0], rgb[1], rgb[2])
		}
		p.channels, p.pixels = 1, p.pixels[:p.height*p.width]
	}
}

// pick fills an RGB picture with the high bytes of pixels whose rows, pixels and channels lie so many bytes apart.
func (p picture) pick(pixels []byte, rowStride, pixelStride, channelStride int) {
	for y := range p.height {
		from, to := pixels[y*rowStride:], p.row(y)
		for x := range p.width {
			at := x * pixelStride
			to[3*x], to[3*x+1], to[3*x+2] = from[at], from[at+channelStride], from[at+2*channelStride]
		}
	}
}

func (w *workspace) convertYCbCr(m *image.YCbCr) {
	p := w.current
	last := m.COffset(p.width-1, p.height-1)
	stored := size{last/m.CStride + 1, last%m.CStride + 1} // of the chroma planes
	across, down := subsampling(m.SubsampleRatio)
	for y := range p.height {
		// Where chroma has half the resolution, libjpeg mixes the two nearest samples 3 to 1, and so does this.
		near, far := y/down, y/down
		if down == 2 {
			far = min(max(near+2*(y%2)-1, 0), stored.height-1)
		}
		for i, plane := range [...][]byte{m.Cb, m.Cr} {
			w.chroma[i] = resized(w.chroma[i], stored.width*across)
			upsample(w.chroma[i], plane[near*m.CStride:][:stored.width], plane[far*m.CStride:][:stored.width], across)
		}
		row, blue, red := p.row(y), w.chroma[0][:p.width], w.chroma[1][:p.width]
		for x, luma := range m.Y[y*m.YStride:][:p.width] {
			rgb := row[3*x:][:3]
			rgb[0], rgb[1], rgb[2] = color.YCbCrToRGB(luma, blue[x], red[x])
		}
	}
}

// subsampling returns how many pixels share a chroma sample in each direction.
func subsampling(ratio image.YCbCrSubsampleRatio) (across, down int) {
	switch ratio {
	case image.YCbCrSubsampleRatio422:
		return 2, 1
	case image.YCbCrSubsampleRatio420:
		return 2, 2
	case image.YCbCrSubsampleRatio440:
		return 1, 2
	case image.YCbCrSubsampleRatio411:
		return 4, 1
	case image.YCbCrSubsampleRatio410:
		return 4, 2
	}
	return 1, 1
}

// upsample makes a row of chroma from the two nearest stored rows.
func upsample(row, near, far []byte, across int) {
	at := func(i int) int { return 3*int(near[i]) + int(far[i]) }
	if across != 2 {
		for x := range row {
			row[x] = byte((at(x/across) + 2) >> 2)
		}
		return
	}
	before, here := at(0), at(0)
	for i := range near {
		after := at(min(i+1, len(near)-1))
		row[2*i], row[2*i+1] = byte((3*here+before+8)>>4), byte((3*here+after+7)>>4)
		before, here = here, after
	}
}
