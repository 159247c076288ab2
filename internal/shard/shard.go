// Package shard says how a large value is divided among replicas: by rows, in whole blocks.
//
// A block is also the unit in which a gradient's squares are summed. So a norm has the same bits however many replicas
// divide the blocks, or if none do.
package shard

import (
	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/tensor"
)

// leastBlock is the fewest elements in a block. A change to it changes the rounding of clipped gradients.
const leastBlock = 4096

// BlockRows returns how many rows of a shape that has elements and an axis make a block.
func BlockRows(shape tensor.Shape) int { return (leastBlock-1)/shape[1:].Len() + 1 }

// BlockLength returns the elements in those rows.
func BlockLength(shape tensor.Shape) int { return BlockRows(shape) * shape[1:].Len() }

// Divisible reports whether a shape has more than one block.
func Divisible(shape tensor.Shape) bool {
	return len(shape) > 0 && shape.Len() > 0 && shape[0] > BlockRows(shape)
}

// Start returns the first row of a replica, or the number of rows for the replica after the last. The shape is divisible.
func Start(shape tensor.Shape, replicas, replica int) int {
	return StartInBlocks(shape[0], BlockRows(shape), replicas, replica)
}

// Rows returns how many rows of a divisible shape each replica holds. Some may hold none.
func Rows(shape tensor.Shape, replicas int) []int {
	return InBlocks(shape[0], BlockRows(shape), replicas)
}

// InBlocks deals out rows in blocks, as evenly as possible and larger parts first. The last block may be short.
func InBlocks(rows, block, replicas int) []int {
	parts := make([]int, max(replicas, 0))
	for replica := range parts {
		parts[replica] = StartInBlocks(rows, block, replicas, replica+1) - StartInBlocks(rows, block, replicas, replica)
	}
	return parts
}

// StartInBlocks returns the first row that [InBlocks] gives a replica.
func StartInBlocks(rows, block, replicas, replica int) int {
	blocks := rows/block + min(rows%block, 1)
	first := even.Start(blocks, replicas, replica)
	if first == blocks {
		return rows
	}
	return first * block
}
