package mpi

import (
	"os"
	"slices"
	"strings"
)

// An MPI that uses RDMA registers the pages of a message with the network card, and caches the registration by address.
// It learns that pages are gone by hooking the C library's munmap and madvise, which Go does not call. The card would
// then go on reading and writing the old pages, so the caches must be off before MPI loads.

// A cache is one library's, with the variables that turn it off.
type cache struct {
	off     map[string]string
	synonym string // another name that the user may have set
}

var caches = []cache{
	// Older releases of UCX have a cache in each transport too, none of which starts without memory events.
	{off: map[string]string{"UCX_RCACHE_ENABLE": "n", "UCX_MEM_EVENTS": "n"}},
	{off: map[string]string{"OMPI_MCA_mpi_leave_pinned": "0"}, synonym: "OMPI_MCA_opal_leave_pinned"},
	{off: map[string]string{"FI_MR_CACHE_MAX_COUNT": "0"}}, // libfabric, under MPICH, Intel's and Cray's
	{off: map[string]string{"PSM3_MR_CACHE_MODE": "0"}},
	{off: map[string]string{"MV2_USE_LAZY_MEM_UNREGISTER": "0", "MVP_USE_LAZY_MEM_UNREGISTER": "0"}}, // MVAPICH 2, and later
}

// turnOffCaches leaves alone a variable that is set, and all those of a cache that the user has asked for.
func turnOffCaches() {
	for _, c := range caches {
		if c.chosen() {
			continue
		}
		for name, value := range c.off {
			if os.Getenv(name) == "" {
				_ = os.Setenv(name, value) // the name is valid; without cgo, purego passes it on to C
			}
		}
	}
}

func (c cache) chosen() bool {
	for name := range c.off {
		if !slices.Contains([]string{"", "0", "n", "no", "off"}, strings.ToLower(os.Getenv(name))) {
			return true
		}
	}
	return os.Getenv(c.synonym) != ""
}
