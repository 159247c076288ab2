//go:build linux || darwin

package memory

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	minMapping = 64 << 20

	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_NORESERVE
)

func mapPages(size int) ([]byte, error) { return unix.Mmap(-1, 0, size, readWrite, anonymous) }

// commitPages only gives advice: a page gets its memory when it is first touched.
func commitPages(pages []byte) error {
	const (
		adviseHugePages = 14 // Linux's MADV_HUGEPAGE
		worthHugePages  = 16 << 20
	)
	if runtime.GOOS == "linux" && len(pages) >= worthHugePages { // or else each row of a table would miss the TLB
		_ = unix.Madvise(pages, adviseHugePages) // the kernel may have none
	}
	return nil
}

func releasePages(pages []byte) error {
	if runtime.GOOS == "linux" {
		return unix.Madvise(pages, unix.MADV_DONTNEED)
	}
	// macOS may take advice late, but it drops the pages that a new mapping replaces.
	_, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&pages[0]), uintptr(len(pages)), readWrite, anonymous|unix.MAP_FIXED)
	return err
}

// unmapPages leaves only addresses behind if it fails, which it does when the process has too many mappings.
func unmapPages(pages []byte) {
	if unix.Munmap(pages) != nil {
		_ = releasePages(pages) // nothing else is left to try
	}
}
