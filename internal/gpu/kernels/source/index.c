// The whole is [outer, length, inner], and what is picked from it [outer, picks, inner].
KERNEL gather(char *out, const char *x, int size, const char *indices, int dtype, Index count, Index length, Index picks,
              Index inner) {
  if (POSITION >= count) return;
  const Index slice = POSITION / inner, index = load_index(indices, dtype, slice % picks, length);
  store_bits(out, size, POSITION, load_bits(x, size, (slice / picks * length + index) * inner + POSITION % inner));
}

// element_places gives the place in the whole of each of some indices, which lie a stride apart along their axis.
KERNEL element_places(ulong *places, const char *indices, int dtype, Index length, long origin, Index limit, Index stride,
                      int rank, Index shape[AXES], Index strides[AXES]) {
  if (POSITION >= length) return;
  places[POSITION] = origin + offset_of(POSITION, rank, shape, strides) + (long)load_index(indices, dtype, POSITION, limit) * stride;
}

// A scatter is deterministic because its picks are sorted by their places. The thread of the first pick of a place does all.
DEVICE bool is_first(const GLOBAL ulong *places, Index i) { return i == 0 || places[i - 1] != places[i]; }

DEVICE Index picks_alike(const GLOBAL ulong *places, Index first, Index picks) {
  Index stop = first + 1;
  while (stop < picks && places[stop] == places[first]) stop++;
  return stop - first;
}

KERNEL scatter_elements(char *out, const char *updates, int size, const ulong *places, const long *order, Index picks) {
  const Index i = POSITION;
  if (i >= picks || !is_first(places, i)) return;
  store_bits(out, size, (Index)places[i], load_bits(updates, size, (Index)order[i + picks_alike(places, i, picks) - 1]));
}

// See addFloatsAt in kernel/elements.go.
KERNEL scatter_add_elements(T *out, const T *updates, const ulong *places, const long *order, Index picks, bool compensates) {
  const Index first = POSITION;
  if (first >= picks || !is_first(places, first)) return;
  T sum = out[places[first]], lost = 0;
  for (Index i = first; i < picks && places[i] == places[first]; i++) {
    const T term = compensates ? OP(Add)(updates[order[i]], lost) : updates[order[i]], next = OP(Add)(sum, term);
    lost = OP(Sub)(term, OP(Sub)(next, sum));
    if (OP(Sub)(lost, lost) != 0) lost = 0;  // it is not finite
    sum = next;
  }
  out[places[first]] = sum;
}

// scatter_add does one round of the picks. The updates for a place that has more than most are summed in blocks first.
KERNEL scatter_add(T *out, const T *updates, const ulong *places, const long *order, Index count, Index length, Index picks,
                   Index all_picks, Index inner, Index most) {
  const Index column = POSITION % inner, first = POSITION / inner % picks, outer = POSITION / inner / picks;
  if (POSITION >= count || !is_first(places, first) || places[first] >= (ulong)length) return;
  out += (outer * length + (Index)places[first]) * inner + column;
  updates += outer * all_picks * inner + column;
  order += first;
  const Index terms = picks_alike(places, first, picks), blocks = ceil_div(terms, SEQUENTIAL_ROWS);
  if (terms <= most) {
    T sum = *out;
    for (Index i = 0; i < terms; i++) sum = OP(Add)(sum, updates[order[i] * inner]);
    *out = sum;
    return;
  }
  T sums[TREE_HEIGHT];
  int held = 0;
  for (Index block = 0; block < blocks; block++) {
    const Index start = block * SEQUENTIAL_ROWS, stop = lesser(start + SEQUENTIAL_ROWS, terms);
    T sum = updates[order[start] * inner];
    for (Index i = start + 1; i < stop; i++) sum = OP(Add)(sum, updates[order[i] * inner]);
    for (int merges = merges_after(block, blocks); merges > 0; merges--) sum = OP(Add)(sums[--held], sum);
    sums[held++] = sum;
  }
  *out = OP(Add)(*out, sums[0]);
}
