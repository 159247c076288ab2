package machine

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Go's runtime aborts when it cannot map memory, so it is left enough to grow. It reserves addresses 64 MiB at a time,
// and makes them writable 4 MiB at a time. The rest is for the stacks of new threads.
const (
	reservedAddresses = 96 << 20
	reservedData      = 32 << 20
)

// Room returns how many more bytes may be mapped under the limits of ulimit -v and ulimit -d, or [Unlimited].
func Room() int64 {
	addressLimit, dataLimit := limitOf(unix.RLIMIT_AS), limitOf(unix.RLIMIT_DATA)
	if addressLimit == Unlimited && dataLimit == Unlimited {
		return Unlimited
	}
	addresses, data := mapped()
	return max(min(addressLimit-addresses-reservedAddresses, dataLimit-data-reservedData), 0)
}

func limitOf(resource int) int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(resource, &limit) != nil {
		return Unlimited
	}
	return int64(min(limit.Cur, Unlimited))
}

// mapped returns the bytes that count against each limit, or zeros without /proc.
func mapped() (addresses, data int64) {
	pages, err := os.ReadFile("/proc/self/statm")
	if err != nil {
		return 0, 0
	}
	fields := strings.Fields(string(pages))
	if len(fields) < 6 {
		return 0, 0
	}
	addresses, _ = strconv.ParseInt(fields[0], 10, 64) // 0 if it is no number
	data, _ = strconv.ParseInt(fields[5], 10, 64)
	page := int64(os.Getpagesize())
	return addresses * page, data * page
}
