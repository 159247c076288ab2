package customdevice

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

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

// ParseName reads a full name, or a short one such as CPU:1, cpu:1 or /device:CPU:1, which it completes from the
// local task.
func ParseName(text string) (Name, error) {
	// Every program links this, so it does without regexp, which is a thirtieth of a small one.
	job, rest := cutField(text, "/job:", localJob)
	replica, rest := cutField(rest, "/replica:", "0")
	task, rest := cutField(rest, "/task:", "0")
	device, found := strings.CutPrefix(rest, "/device:")
	if !found || !strings.Contains(device, ":") {
		device = strings.TrimPrefix(rest, "/")
	}
	deviceType, index, _ := strings.Cut(device, ":")
	name := Name{job, nameNumber(replica), nameNumber(task), strings.ToUpper(deviceType), nameNumber(index)}
	if min(name.Replica, name.Task, name.Index) < 0 || !consistsOf(job, wordCharacters+".-") || !isDeviceType(deviceType) {
		return Name{}, invalid.Argument("%q is not a device name; write CPU:0, or in full %v", text, LocalName("CPU", 0))
	}
	return name, nil
}

const (
	letters        = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	digits         = "0123456789"
	wordCharacters = letters + digits + "_"
)

func consistsOf(text, characters string) bool {
	return text != "" && strings.Trim(text, characters) == ""
}

// cutField returns what lies between a prefix of the text and the next slash, and the rest from that slash on.
func cutField(text, prefix, absent string) (value, rest string) {
	field, found := strings.CutPrefix(text, prefix)
	end := strings.IndexByte(field, '/')
	if !found || end < 0 {
		return absent, text
	}
	return field[:end], field[end:]
}

// nameNumber returns the value of up to nine digits, or else -1.
func nameNumber(text string) int {
	if !consistsOf(text, digits) || len(text) > 9 {
		return -1
	}
	n, _ := strconv.Atoi(text) // which cannot fail on those
	return n
}

func isDeviceType(text string) bool {
	return consistsOf(text, wordCharacters) && consistsOf(text[:1], letters) && text != "job" && text != "replica" && text != "task"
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
