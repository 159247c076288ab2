package testutil

import (
	"cmp"
	"container/heap"
)

// A priorityQueue gives its values in order of their keys, and those of one key in the order in which they came.
type priorityQueue[Key cmp.Ordered, Value any] struct {
	items  itemHeap[Key, Value]
	pushed uint64
}

func (q *priorityQueue[Key, Value]) empty() bool { return len(q.items) == 0 }

// least returns the key of the next value, which must exist.
func (q *priorityQueue[Key, Value]) least() Key { return q.items[0].key }

func (q *priorityQueue[Key, Value]) push(key Key, value Value) {
	heap.Push(&q.items, item[Key, Value]{key, q.pushed, value})
	q.pushed++
}

func (q *priorityQueue[Key, Value]) pop() Value { return heap.Pop(&q.items).(item[Key, Value]).value }

type item[Key cmp.Ordered, Value any] struct {
	key    Key
	number uint64
	value  Value
}

// An itemHeap implements [heap.Interface].
type itemHeap[Key cmp.Ordered, Value any] []item[Key, Value]

func (h *itemHeap[Key, Value]) Len() int      { return len(*h) }
func (h *itemHeap[Key, Value]) Swap(i, j int) { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *itemHeap[Key, Value]) Push(x any)    { *h = append(*h, x.(item[Key, Value])) }

func (h *itemHeap[Key, Value]) Less(i, j int) bool {
	a, b := &(*h)[i], &(*h)[j]
	return a.key < b.key || a.key == b.key && a.number < b.number
}

func (h *itemHeap[Key, Value]) Pop() any {
	last := len(*h) - 1
	popped := (*h)[last]
	clear((*h)[last:])
	*h = (*h)[:last]
	return popped
}
