package kernel

import (
	"context"
	"sync"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/spin"
	"github.com/lockstep/lockstep/tensor"
)

// The right operand is packed, a block at a time, into panels one cache line wide. A few rows of the left operand
// then stay in the first-level cache while the block streams past them from the second. Each element of the result
// is one chain of additions in order of depth, whatever the blocking.
const (
	tileRows    = 6
	panelBytes  = 64
	blockDepth  = 256
	blockBytes  = 256 << 10
	blockRows   = 170 * tileRows
	sharedParts = 8 // how many blocks of columns to offer to idle replicas
	minPanels   = 4 // in such a block, so that a row of the left operand is worth loading
	packedRows  = 8 // rows that one call packs; the hardware prefetches that many streams
)

// A tileLoop multiplies a few rows of a by packed panels of b, and stores or adds the tiles into c.
// Strides are in bytes.
type tileLoop func(c, a, b *byte, cStride, aStride, depth, panels int, accumulate bool)

// A matrix is stored row by row or, if transposed, column by column. The stride is in elements.
type matrix struct {
	data       []byte
	stride     int
	transposed bool
}

func (m matrix) from(row, column, size int) []byte {
	if m.transposed {
		row, column = column, row
	}
	return m.data[(row*m.stride+column)*size:]
}

// A multiplier holds the working memory of a product.
type multiplier struct {
	packed []byte // a block of the right operand
	left   []byte // a block of a transposed left operand
	edge   []byte // a tile that overhangs the result
	dtype  tensor.DType
	size   int
}

var multipliers = sync.Pool{New: func() any {
	return &multiplier{packed: memory.New(blockBytes), edge: memory.New(tileRows * panelBytes)}
}}

func takeMultiplier(dtype tensor.DType) *multiplier {
	p := multipliers.Get().(*multiplier)
	p.dtype, p.size = dtype, dtype.Size()
	return p
}

// MatMul multiplies the matrices in the last two axes of a and b, whose other axes broadcast.
func MatMul(ctx context.Context, out, a, b *tensor.Tensor, transposeA, transposeB bool) error {
	if a.Len() == 0 || b.Len() == 0 {
		clear(out.Bytes())
		return nil
	}
	batch, m, n := matrices(out)
	batchA, rowsA, columnsA := matrices(a)
	batchB, rowsB, columnsB := matrices(b)
	depth := rowsA * columnsA / m
	if batchB.Len() == 1 && !transposeA {
		m, batch, batchA, batchB = m*batch.Len(), nil, nil, nil // one tall product packs b once
	}
	p := takeMultiplier(out.DType())
	defer multipliers.Put(p)

	w := newWalk(batch, stridesOf(batch), broadcastStrides(batchA, batch), broadcastStrides(batchB, batch))
	for start := range w.rows {
		for i := range w.row.length {
			nth := func(operand int, t *tensor.Tensor, length int) []byte {
				return t.Bytes()[(start[operand]+i*w.row.steps[operand])*length*p.size:][:length*p.size]
			}
			left := matrix{nth(1, a, m*depth), columnsA, transposeA}
			right := matrix{nth(2, b, rowsB*columnsB), columnsB, transposeB}
			if err := p.multiply(ctx, matrix{data: nth(0, out, m*n), stride: n}, left, right, m, n, depth); err != nil {
				return err
			}
		}
	}
	return nil
}

func matrices(t *tensor.Tensor) (batch tensor.Shape, rows, columns int) {
	shape := t.Shape()
	return shape[:len(shape)-2], shape[len(shape)-2], shape[len(shape)-1]
}

// evenly returns the size of the fewest equal blocks, in whole units and at most limit, that cover total.
func evenly(total, limit, unit int) int {
	blocks := (total + limit - 1) / limit
	return ((total+blocks-1)/blocks + unit - 1) / unit * unit
}

func (p *multiplier) multiply(ctx context.Context, c, a, b matrix, m, n, k int) error {
	width := panelBytes / p.size
	maxRows, maxDepth := evenly(m, blockRows, tileRows), evenly(k, blockDepth, 4)
	maxColumns := evenly(n, min(blockBytes/panelBytes/maxDepth, max(n/width/sharedParts, minPanels))*width, width)
	for top := 0; top < m; top += maxRows {
		rows := min(maxRows, m-top)
		for front := 0; front < k; front += maxDepth {
			depth := min(maxDepth, k-front)
			left := p.rowMajor(a, top, front, rows, depth)
			spin.Share((n+maxColumns-1)/maxColumns, func(part int) {
				if ctx.Err() != nil {
					return
				}
				own, column := takeMultiplier(p.dtype), part*maxColumns
				defer multipliers.Put(own)
				columns := min(maxColumns, n-column)
				own.pack(b, front, column, depth, columns)
				own.block(matrix{data: c.from(top, column, p.size), stride: c.stride}, left, rows, columns, depth, front > 0)
			})
			if err := ctx.Err(); err != nil {
				return err
			}
		}
	}
	return nil
}

// rowMajor returns a block of a, which it copies only if a is transposed.
func (p *multiplier) rowMajor(a matrix, top, front, rows, depth int) matrix {
	if !a.transposed {
		return matrix{data: a.from(top, front, p.size), stride: a.stride}
	}
	stride := depth + panelBytes/p.size // rows a power of two apart would evict each other from the cache
	if size := rows * stride * p.size; len(p.left) < size {
		p.left = memory.New(size)
	}
	transpose(p.size, p.left, stride, a.from(top, front, p.size), a.stride, depth, rows)
	return matrix{data: p.left, stride: stride}
}

// pack lays a block of b out as panels, and pads the last one with zeros.
func (p *multiplier) pack(b matrix, front, column, depth, columns int) {
	width, panelSize := panelBytes/p.size, depth*panelBytes
	done := 0
	if whole := columns / width; !b.transposed && active.packPanels != nil && whole > 0 {
		for row := 0; row < depth; row += packedRows {
			src := b.from(front+row, column, p.size)
			active.packPanels(&p.packed[row*panelBytes], &src[0], panelSize, b.stride*p.size, min(packedRows, depth-row), whole)
		}
		done = whole * width
	}
	for ; done < columns; done += width {
		panel, used := p.packed[done/width*panelSize:][:panelSize], min(width, columns-done)
		if used < width {
			clear(panel)
		}
		if b.transposed {
			transpose(p.size, panel, width, b.from(front, column+done, p.size), b.stride, used, depth)
			continue
		}
		copyRows(panel, panelBytes, b.from(front, column+done, p.size), b.stride*p.size, depth, used*p.size)
	}
}

// block multiplies a row-major a by the packed block.
func (p *multiplier) block(c, a matrix, rows, columns, depth int, accumulate bool) {
	cStride, aStride := c.stride*p.size, a.stride*p.size
	whole, overhang := columns*p.size/panelBytes, columns*p.size%panelBytes
	_, _ = c.from(rows-1, columns-1, p.size)[0], a.from(rows-1, depth-1, p.size)[0] // for the assembly
	for top := 0; top < rows; {
		height := min(tileRows, rows-top)
		if rest := rows - top; rest > tileRows && rest <= tileRows+2 {
			height = 4 // a tile of one or two rows cannot keep the arithmetic units busy
		}
		tiles, out, left := active.tiles[p.dtype][height], c.data[top*cStride:], &a.data[top*aStride]
		tiles(&out[0], left, &p.packed[0], cStride, aStride, depth, whole, accumulate)
		if overhang > 0 {
			out = out[whole*panelBytes:]
			if accumulate {
				copyRows(p.edge, panelBytes, out, cStride, height, overhang)
			}
			tiles(&p.edge[0], left, &p.packed[whole*depth*panelBytes], panelBytes, aStride, depth, 1, accumulate)
			copyRows(out, cStride, p.edge, panelBytes, height, overhang)
		}
		top += height
	}
}

func copyRows(dst []byte, dstStride int, src []byte, srcStride, rows, length int) {
	for row := range rows {
		copy(dst[row*dstStride:][:length], src[row*srcStride:])
	}
}
