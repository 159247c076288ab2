// What every kernel may use, whatever the dialect.

// The place of a thread among all of the launch.
#define POSITION (GROUP * THREADS + THREAD)

// A loop of constant length. It is unrolled, so that the arrays it indexes stay in registers.
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)

// A loop whose rounds the threads of a group divide.
#define TOGETHER(i, count) for (Index i = THREAD; i < (count); i += THREADS)

// A loop that has barriers, and at least one round. If a compiler for CPUs had to allow for none, it would copy all that follows.
#define ROUNDS(i, stop, step) for (Index i = 0, more = 1; more; i += (step), more = i < (stop))

#define INFINITE bits_float(0x7f800000)
#define NOT_A_NUMBER bits_float(0x7fc00000)

enum { BOOL = 1, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

enum { SUM, PRODUCT, LARGEST, SMALLEST };  // how a reduction folds

DEVICE Index lesser(Index a, Index b) { return a < b ? a : b; }
DEVICE Index greater(Index a, Index b) { return a < b ? b : a; }
DEVICE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Kernels that only move elements take their size as an argument, so that one kernel serves all types.
DEVICE ulong load_bits(const GLOBAL char *array, int size, Index i) {
  if (size == 4) return ((const GLOBAL uint *)array)[i];
  if (size == 8) return ((const GLOBAL ulong *)array)[i];
  if (size == 2) return ((const GLOBAL ushort *)array)[i];
  return ((const GLOBAL uchar *)array)[i];
}

DEVICE void store_bits(GLOBAL char *array, int size, Index i, ulong bits) {
  if (size == 4) ((GLOBAL uint *)array)[i] = (uint)bits;
  else if (size == 8) ((GLOBAL ulong *)array)[i] = bits;
  else if (size == 2) ((GLOBAL ushort *)array)[i] = (ushort)bits;
  else ((GLOBAL uchar *)array)[i] = (uchar)bits;
}

DEVICE int size_of(int dtype) {
  if (dtype == BOOL || dtype == INT8 || dtype == UINT8) return 1;
  if (dtype == INT32 || dtype == UINT32 || dtype == FLOAT32) return 4;
  return dtype == INT64 || dtype == UINT64 || dtype == FLOAT64 ? 8 : 2;
}

DEVICE long integer_of(int dtype, ulong bits) {
  if (dtype == INT8) return (signed char)bits;
  if (dtype == INT16) return (short)bits;
  return dtype == INT32 ? (long)(int)bits : (long)bits;
}

DEVICE long load_integer(const GLOBAL char *array, int dtype, Index i) {
  return integer_of(dtype, load_bits(array, size_of(dtype), i));
}

// load_index gives 0 for an index that is out of range. Another kernel reports it, but does not stop the queue.
DEVICE Index load_index(const GLOBAL char *array, int dtype, Index i, Index limit) {
  const long index = load_integer(array, dtype, i);
  return 0 <= index && index < limit ? (Index)index : 0;
}

// A walk has up to AXES axes, the innermost first.
// offset_of returns where the ith element of a walk lies. An optimizer shares the divisions of calls with one shape.
DEVICE Index offset_of(Index i, int rank, const Index *shape, const Index *strides) {
  Index offset = 0;
  EACH(axis, AXES) {
    if (axis + 1 < rank) {
      offset += i % shape[axis] * strides[axis];
      i /= shape[axis];
    } else if (axis + 1 == rank) {
      offset += i * strides[axis];
    }
  }
  return offset;
}

// merges_after returns how many subtrees end with a block, where so many blocks are summed in halves.
DEVICE int merges_after(Index block, Index blocks) {
  int merges = 0;
  for (Index start = 0, stop = blocks; stop - start > 1;) {
    const Index middle = (start + stop) / 2;
    if (block < middle) stop = middle, merges = 0;
    else start = middle, merges++;
  }
  return merges;
}
