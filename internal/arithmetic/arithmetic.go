// Package arithmetic tells whether the processes of a job round alike.
package arithmetic

import (
	"context"
	"log/slog"
	"slices"
	"strconv"
	"strings"
)

// A Kind is all that a process's rounding depends on.
type Kind struct {
	Kernels  string
	Revision int
}

// Of returns the kind of a process that has named the given revision, or 0.
func Of(kernels string, revision int) Kind { return Kind{kernels, max(revision, first)} }

const separator = "/r"

// String formats a kind as avx2/r2.
func (k Kind) String() string { return k.Kernels + separator + strconv.Itoa(k.Revision) }

// Parse reads what String gives, or the kernels alone.
func Parse(text string) Kind {
	kernels, digits, _ := strings.Cut(text, separator)
	revision, _ := strconv.Atoi(digits) // 0 if there are none
	return Of(kernels, revision)
}

// A Mix holds the kinds in one job.
type Mix []Kind

func (m Mix) oneRevision() bool {
	return !slices.ContainsFunc(m, func(k Kind) bool { return k.Revision != m[0].Revision })
}

// fusing are the kernels that add each product of a sum without rounding it. They all give the same bits.
var fusing = []string{"avx2", "avx512", "neon", "opencl", "cuda"}

// Alike reports whether the job's bits are the same wherever each replica runs.
func (m Mix) Alike() bool {
	fused := func(k Kind) bool { return slices.Contains(fusing, k.Kernels) }
	return m.oneRevision() && !slices.ContainsFunc(m, func(k Kind) bool { return k != m[0] && (!fused(k) || !fused(m[0])) })
}

// Names lists some of the job's kinds, sorted and each once. They show their revisions only if the job has several.
func (m Mix) Names(kinds []Kind) (names []string) {
	plain := m.oneRevision()
	for _, k := range kinds {
		if plain {
			names = append(names, k.Kernels)
		} else {
			names = append(names, k.String())
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Warn logs a warning unless the kinds are alike.
func (m Mix) Warn(ctx context.Context, logger *slog.Logger) {
	if !m.Alike() {
		logger.WarnContext(ctx, "the processes have kernels that round differently, so the weights depend on where each replica runs", "kernels", m.Names(m))
	}
}
