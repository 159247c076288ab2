// Package even splits rows or elements as evenly as possible, larger parts first.
package even

// Start returns where a part begins. That of the part after the last is the total.
func Start(total, parts, part int) int { return part*(total/parts) + min(part, total%parts) }

// Parts returns the length of each.
func Parts(total, parts int) []int {
	lengths := make([]int, max(parts, 0))
	for part := range lengths {
		lengths[part] = Start(total, parts, part+1) - Start(total, parts, part)
	}
	return lengths
}
