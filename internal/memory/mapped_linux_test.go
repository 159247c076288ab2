package memory

import "testing"

func TestFreedMemoryStaysReadableWhenAsked(t *testing.T) {
	KeepMapped()
	defer keepMapped.Store(false)
	var h Heap
	e, err := h.Take(1 << 20)
	if err != nil {
		t.Fatal(err)
	}
	data := e.Bytes()
	data[0] = 1
	h.Free(e)
	h.Trim(0)
	if data[0] != 0 {
		t.Error("the page was not returned")
	}
}
