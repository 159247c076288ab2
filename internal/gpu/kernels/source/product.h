// A Run is a kernel.Run: a leaf of the tree in which a long sum is added.
typedef struct { long first, count, width, merges; } Run;
