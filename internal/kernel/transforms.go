package kernel

// The transforms of Winograd's method. Each takes a square of vectors d to M·d·Mᵀ.
const (
	fromPixels = iota
	fromFilter // but for the factors of scalePlanes
	toResults
	fromResults // the transpose of toResults, for a gradient
	toFilter    // that of fromFilter
	transformKinds
)

// transformMatrices has each M. Terms are added in order, and the first of each row is positive.
var transformMatrices = [transformKinds][][]int8{
	fromPixels:  {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, 1, -1, 0}, {0, 1, 0, -1}},
	fromFilter:  {{1, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 1}},
	toResults:   {{1, 1, 1, 0}, {0, 1, -1, 1}},
	fromResults: {{1, 0}, {1, 1}, {1, -1}, {0, 1}},
	toFilter:    {{1, 1, 1, 0}, {0, 1, -1, 0}, {0, 1, 1, 1}},
}

// A squareView is squares whose elements are runs of float32. Its steps are in bytes.
type squareView struct {
	data                []byte
	row, column, square int
}

// A transformJob has the fields of two views, and the bytes of a run, which are whole vectors.
type transformJob struct {
	dst, src                     *byte
	dstRow, dstColumn, dstSquare int
	srcRow, srcColumn, srcSquare int
	squares, run                 int
}

// first checks the bounds of so many squares, which assembly does not, and returns their first byte.
func (g squareView) first(side, squares, run int) *byte {
	_ = g.data[(side-1)*(g.row+g.column)+(squares-1)*g.square+run-1]
	return &g.data[0]
}

func (w *workspace) transform(kind int, dst, src squareView, squares, run int) {
	m := transformMatrices[kind]
	w.transforming = transformJob{
		dst.first(len(m), squares, run), src.first(len(m[0]), squares, run),
		dst.row, dst.column, dst.square, src.row, src.column, src.square, squares, run,
	}
	if fast := active.transforms[kind]; fast != nil {
		fast(&w.transforming)
	} else {
		portableTransform(m, &w.transforming)
	}
}

type portableVector = [portableLanes]float32

func portableTransform(m [][]int8, job *transformJob) {
	var combined [4]portableVector // a row of M·d
	for square := range job.squares {
		for offset := 0; offset < job.run; offset += 4 * portableLanes {
			from, to := square*job.srcSquare+offset, square*job.dstSquare+offset
			for i, down := range m {
				for column := range down {
					combineVectors(&combined[column], down, func(row int) *portableVector {
						return at[portableVector](job.src, from+row*job.srcRow+column*job.srcColumn)
					})
				}
				for j, across := range m {
					out := at[portableVector](job.dst, to+i*job.dstRow+j*job.dstColumn)
					combineVectors(out, across, func(column int) *portableVector { return &combined[column] })
				}
			}
		}
	}
}

func combineVectors(sum *portableVector, signs []int8, term func(int) *portableVector) {
	begun := false
	for i, sign := range signs {
		switch {
		case sign == 0:
		case !begun:
			*sum, begun = *term(i), true
		default:
			for lane, x := range term(i) {
				sum[lane] += float32(float32(sign) * x)
			}
		}
	}
}
