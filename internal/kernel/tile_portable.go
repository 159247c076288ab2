package kernel

import "unsafe"

const (
	portableLanes = 8 // as many sums as stay in registers
	portableRows  = 6
)

// portableTiler takes the size of an element, and portableTiles for its type.
func portableTiler(size int, tiles func(job *tileJob, rows, vector, vectors int, lanewise bool)) tiler {
	t := tiler{vector: portableLanes * size}
	for rows := 1; rows <= portableRows; rows++ {
		loop := func(vectors int, lanewise bool) tileLoop {
			return func(job *tileJob) { tiles(job, rows, t.vector, vectors, lanewise) }
		}
		t.narrow, t.wide = append(t.narrow, loop(1, false)), append(t.wide, loop(2, false))
		t.lanewise = [2][]tileLoop{append(t.lanewise[0], loop(1, true)), append(t.lanewise[1], loop(2, true))}
	}
	return t
}

func at[T any](p *byte, offset int) *T { return (*T)(unsafe.Add(unsafe.Pointer(p), offset)) }

func portableTiles[T number](job *tileJob, rows, vector, vectors int, lanewise bool) {
	for tile := range job.tiles {
		for row := range rows {
			for left := 0; left < vectors*vector; left += vector {
				out := at[[portableLanes]T](job.c, tile*job.cTile+row*job.cRow+left)
				old := *out
				if !job.accumulate {
					clear(out[:])
				}
				if inA, inB := tile*job.aTile+row*job.aRow, tile*job.bTile+left; lanewise {
					addLanewiseProducts(out, job, inA+left, inB)
				} else {
					addProducts(out, job, inA, inB)
				}
				for i := 0; job.add && i < len(out); i++ {
					out[i] += old[i]
				}
				for i := 0; job.bias != nil && i < len(out); i++ {
					out[i] += at[[portableLanes]T](job.bias, tile*job.biasTile+left)[i]
				}
				for i := 0; job.multiply && i < len(out); i++ {
					out[i] *= old[i]
				}
				for i := 0; job.relu && i < len(out); i++ {
					out[i] = relu(out[i])
				}
			}
		}
	}
}

func addProducts[T number](out *[portableLanes]T, job *tileJob, inA, inB int) {
	s0, s1, s2, s3, s4, s5, s6, s7 := out[0], out[1], out[2], out[3], out[4], out[5], out[6], out[7]
	for range job.segments {
		for range job.depth {
			x, y := *at[T](job.a, inA), at[[portableLanes]T](job.b, inB)
			s0, s1, s2, s3 = s0+T(x*y[0]), s1+T(x*y[1]), s2+T(x*y[2]), s3+T(x*y[3])
			s4, s5, s6, s7 = s4+T(x*y[4]), s5+T(x*y[5]), s6+T(x*y[6]), s7+T(x*y[7])
			inA, inB = inA+job.aStep, inB+job.bStep
		}
		inA += job.aSkip
	}
	*out = [portableLanes]T{s0, s1, s2, s3, s4, s5, s6, s7}
}

func addLanewiseProducts[T number](out *[portableLanes]T, job *tileJob, inA, inB int) {
	s0, s1, s2, s3, s4, s5, s6, s7 := out[0], out[1], out[2], out[3], out[4], out[5], out[6], out[7]
	for range job.segments {
		for range job.depth {
			x, y := at[[portableLanes]T](job.a, inA), at[[portableLanes]T](job.b, inB)
			s0, s1, s2, s3 = s0+T(x[0]*y[0]), s1+T(x[1]*y[1]), s2+T(x[2]*y[2]), s3+T(x[3]*y[3])
			s4, s5, s6, s7 = s4+T(x[4]*y[4]), s5+T(x[5]*y[5]), s6+T(x[6]*y[6]), s7+T(x[7]*y[7])
			inA, inB = inA+job.aStep, inB+job.bStep
		}
		inA += job.aSkip
	}
	*out = [portableLanes]T{s0, s1, s2, s3, s4, s5, s6, s7}
}
