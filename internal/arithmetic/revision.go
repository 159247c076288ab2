package arithmetic

// Revision numbers the ways in which releases have rounded. Raise it in any release in which a kernel, a decomposition
// or a collective can give other bits for the same operands, even if only to correct them. A new op needs no new revision.
const Revision = 4

// first is the revision of a process that names none.
const first = 1
