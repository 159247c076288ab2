package customdevice

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/internal/invalid"
)

const localJob = "localhost"

// A Name identifies a device, in TensorFlow's form: /job:localhost/replica:0/task:0/device:CPU:0.
type Name struct {
	Job     string // empty is localhost
	Replica int    // of the job; unrelated to the replicas of a parallel device
	Task    int
	Type    string // in upper case
	Index   int
}

// LocalName returns the name of a device of the local task.
func LocalName(deviceType string, index int) Name {
	return Name{Job: localJob, Type: strings.ToUpper(deviceType), Index: index}
}

var namePattern = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(?:/job:([\w.-]+))?(?:/replica:(\d{1,9}))?(?:/task:(\d{1,9}))?(?:^|/|/device:)([A-Za-z]\w*):(\d{1,9})$`)
})

// ParseName reads a full name, or a short one such as CPU:1, cpu:1 or /device:CPU:1, which it completes from the
// local task.
func ParseName(text string) (Name, error) {
	parts := namePattern().FindStringSubmatch(text)
	if parts == nil || parts[4] == "task" || parts[4] == "replica" || parts[4] == "job" {
		return Name{}, invalid.Argument("%q is not a device name; write CPU:0, or in full %v", text, LocalName("CPU", 0))
	}
	number := func(digits string) int {
		n, _ := strconv.Atoi(digits) // absent is 0, and the pattern admits nothing else that fails
		return n
	}
	return Name{cmp.Or(parts[1], localJob), number(parts[2]), number(parts[3]), strings.ToUpper(parts[4]), number(parts[5])}, nil
}

// String returns the full name.
func (n Name) String() string {
	return fmt.Sprintf("/job:%s/replica:%d/task:%d/device:%s", cmp.Or(n.Job, localJob), n.Replica, n.Task, n.Short())
}

// Short returns the name within its task, such as CPU:0.
func (n Name) Short() string { return n.Type + ":" + strconv.Itoa(n.Index) }

// MarshalText returns the full name.
func (n Name) MarshalText() ([]byte, error) { return []byte(n.String()), nil }

// UnmarshalText is [ParseName].
func (n *Name) UnmarshalText(text []byte) (err error) {
	*n, err = ParseName(string(text))
	return err
}

// canonical is n as ParseName would give it.
func (n Name) canonical() Name {
	n.Job = cmp.Or(n.Job, localJob)
	n.Type = strings.ToUpper(n.Type)
	return n
}

// brief is the shortest form that ParseName reads back as n.
func (n Name) brief() string {
	if n.canonical().Job == localJob && n.Replica == 0 && n.Task == 0 {
		return n.Short()
	}
	return n.String()
}
