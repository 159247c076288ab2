package memory

import (
	"bytes"
	"slices"
	"testing"
	"unsafe"

	"pgregory.net/rapid"
)

func TestAHeapKeepsWhatIsInUseAndReturnsTheRest(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var h Heap
		var held []*Extent
		marks, used := map[*Extent]byte{}, 0
		free := func(i int) {
			e := held[i]
			if bytes.Count(e.Bytes(), []byte{marks[e]}) != len(e.Bytes()) {
				t.Fatal("an extent changed while it was in use")
			}
			held, used = slices.Delete(held, i, i+1), used-len(e.Bytes())
			h.Free(e)
		}
		t.Repeat(map[string]func(*rapid.T){
			"take": func(t *rapid.T) {
				size := rapid.IntRange(0, 1<<rapid.IntRange(0, 18).Draw(t, "bits")).Draw(t, "size")
				e, err := h.Take(size)
				if err != nil {
					t.Fatal(err)
				}
				if data := e.Bytes(); len(data) < size || uintptr(unsafe.Pointer(&data[0]))%Alignment != 0 {
					t.Fatalf("got %d bytes at %p for %d", len(data), &data[0], size)
				}
				marks[e] = byte(len(marks)%255 + 1)
				copy(e.Bytes(), bytes.Repeat([]byte{marks[e]}, len(e.Bytes())))
				held, used = append(held, e), used+len(e.Bytes())
			},
			"free": func(t *rapid.T) {
				if len(held) == 0 {
					t.Skip()
				}
				free(rapid.IntRange(0, len(held)-1).Draw(t, "extent"))
			},
			"trim": func(t *rapid.T) {
				spare := rapid.IntRange(0, 1<<17).Draw(t, "spare")
				h.Trim(spare)
				if sharedPages := 2 * pageSize * len(held); h.Spare() > max(spare, sharedPages) {
					t.Fatalf("%d bytes are spare", h.Spare())
				}
			},
			"": func(t *rapid.T) {
				if h.resident != used+h.Spare() || h.mapped != h.resident+h.free[clean].bytes {
					t.Fatalf("of %d bytes mapped and %d resident, %d are used and %d spare", h.mapped, h.resident, used, h.Spare())
				}
			},
		})
		for len(held) > 0 {
			free(0)
		}
		h.Trim(0)
		if h.mapped != 0 {
			t.Fatalf("%d bytes stay mapped", h.mapped)
		}
	})
}

func TestTrimReturnsLonePagesOnceNothingSharesThem(t *testing.T) {
	var h Heap
	defer h.Trim(0)
	take := func(size int) *Extent {
		e, err := h.Take(size)
		if err != nil {
			t.Fatal(err)
		}
		return e
	}
	var small, large []*Extent
	for range 100 {
		small = append(small, take(Alignment))
		large = append(large, take(4*pageSize-Alignment))
	}
	for _, extents := range [][]*Extent{large, small} {
		for _, e := range extents {
			h.Free(e)
		}
		h.Trim(pageSize)
	}
	if h.Spare() > pageSize {
		t.Errorf("%d pages are spare, want at most one", h.Spare()/pageSize)
	}
}
