package memory

import (
	"unsafe"

	"golang.org/x/sys/windows"
)

const minMapping = 64 << 20

func mapPages(size int) ([]byte, error) {
	address, err := windows.VirtualAlloc(0, uintptr(size), windows.MEM_RESERVE, windows.PAGE_READWRITE)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), size), nil
}

func addressOf(pages []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(pages))) }

func commitPages(pages []byte) error {
	_, err := windows.VirtualAlloc(addressOf(pages), uintptr(len(pages)), windows.MEM_COMMIT, windows.PAGE_READWRITE)
	return err
}

func releasePages(pages []byte) error {
	return windows.VirtualFree(addressOf(pages), uintptr(len(pages)), windows.MEM_DECOMMIT)
}

func unmapPages(pages []byte) {
	_ = windows.VirtualFree(addressOf(pages), 0, windows.MEM_RELEASE) // it fails only for what is no mapping
}
